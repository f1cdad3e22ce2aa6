"""A cycle-level model of spmspv.cu, with and without Celty's proposed Sparse SIMT Core.

`workload.py` assigns a weight's strips to SMs and warps as the kernel does. `decoder.py` decodes
their rows and counts the conflicts that those cause. `sm.py` runs the warps event by event, and
`estimate.py` makes the reports of `sparsetrain simulate`. docs/internals/simulator.md gives the
model's assumptions.

As in the RLC-CSC format, a strip is up to 1024 rows of one column, and a unit is 8 of its entries.
"""
