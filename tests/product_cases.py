from gemm_cases import make_atlas_record as measured  # noqa: F401  # ALIAS
