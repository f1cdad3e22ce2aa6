"""The kernels around a decoder layer's GEMMs in training: RoPE, RMSNorm's backward and FP8 casts.

All are bound by memory bandwidth, and compute in fp32 whatever their tensors' dtypes.
"""
