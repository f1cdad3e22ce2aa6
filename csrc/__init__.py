"""CUDA sources, which `sparsetrain.kernels.cuda` compiles on first use."""
