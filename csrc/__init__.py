"""The CUDA sources, which `sparsetrain.kernels.nvrtc` compiles on first use.

The sparse FFN on Hopper (docs/internals/sparse-ffn.md). layouts.cuh defines its terms.

    twell_gate.cu          The gate GEMM and ReLU, with its result packed as TwELL.
    orders.cu              Sorts the tokens and the neurons, so that neighbours fire alike.
    unions.cu              Builds the unions and their buckets.
    union_sample.cu        The SDDMM over each token tile's union.
    ffn_entries.cu         The elementwise work on non-zeros, forward and backward.
    union_products.cu      The SpMMs for y, dx and the weight gradients.

XᵀX on Hopper (docs/internals/gram.md):

    gram_triangle.cu       Computes one triangle of the result, and mirrors it.

Pruned weights, on any GPU from Ampere on (docs/internals/packed-weights.md):

    spmm.cu                A few tokens times a three-layer weight.
    spmspv.cu              One thresholded token times an RLC-CSC or dense weight.
    three_layer_expand.cu  Unpacks a three-layer weight.
    rlc_csc_expand.cu      Unpacks an RLC-CSC weight.

4-bit weights, on the same GPUs and the same page. int4.cuh defines their terms.

    int4_gemv.cu           One thresholded token times a weight that is stored by column.
    int4_gemm.cu           More tokens times that weight, and unpacking it.

Inline PTX for the kernels that use no wgmma belongs in hopper.cuh, ampere.cuh or sparse_cores.cuh.
The tests replace those three headers in order to run these kernels on a CPU.
"""
