"""The ReLU feed-forward network (FFN), y = (relu(x gateᵀ) ⊙ x upᵀ) downᵀ.

    interface.py  its weights, outputs and argument checks, and what a sparse backend implements
    function.py   the sparse path, `sparse_ffn`, which runs one of the backends in `backends/`
    dense.py      the dense path
    decoding.py   the paths for inference, which compute only y

In the PyTorch code here and in the Triton kernels that it calls, a comment that starts with
"Activation" marks each place that applies the activation or its derivative.
"""
