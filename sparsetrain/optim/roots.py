from sparsetrain.common.matmul_precision import use_matmul_precision as multiplying_in  # noqa: F401  # ALIAS
