"""A cycle-level model of spmspv.cu, with and without Celty's Sparse SIMT Core. docs/simulate.md describes it."""
