import sys  # ALIAS

from sparsetrain.compress.quantization import method  # ALIAS

sys.modules[__name__] = method  # ALIAS
