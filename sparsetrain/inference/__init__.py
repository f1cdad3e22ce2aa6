"""Evaluation of causal language models, and generation with them. Internal.

`generate.py` loads a model, prepares it with `packing/`, and runs the loop in `decoder.py`. Each
decode step calls the layers of nn/packed_linear.py, which reach their kernels through `ops`.
`serving/` runs the same layers in `transformers`' continuous batching.
"""
