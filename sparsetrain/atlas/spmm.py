from sparsetrain.atlas.formats import PACKED_PATHS as PATHS  # noqa: F401  # ALIAS
from sparsetrain.atlas.formats import max_spmm_tokens as most_sparse_tokens  # noqa: F401  # ALIAS
