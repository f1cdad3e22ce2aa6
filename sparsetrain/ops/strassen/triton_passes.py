import sys  # ALIAS

from sparsetrain.ops.strassen.backends import triton  # ALIAS

sys.modules[__name__] = triton  # ALIAS
