"""The ReLU feed-forward network (FFN), y = (relu(x gateᵀ) ⊙ x upᵀ) downᵀ.

    interface.py  its weights, outputs and argument checks, and what a sparse backend implements
    function.py   the sparse path, `sparse_ffn`, which runs one of the backends in `backends/`
    dense.py      the dense path
    decoding.py   the paths for inference, which compute only y

With g = relu(x gateᵀ) and u = x upᵀ, the hidden values are h = g ⊙ u. Under squared ReLU they are
h = (g ⊙ u) ⊙ g, in that order: g² can overflow fp16 where h does not. What fires, and what is saved
for backward, is g in both cases.

Here and in the kernels, a comment that starts with "Activation" marks each place that applies the
activation or its derivative.
"""
