import sys  # ALIAS

from sparsetrain.ops.strassen.backends import reference  # ALIAS

sys.modules[__name__] = reference  # ALIAS
