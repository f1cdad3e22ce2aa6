# ruff: noqa
# fmt: off
from sparsetrain.compress.quantization.gptq import solve as solve  # noqa: F401  # ALIAS
from sparsetrain.compress.reconstruction import factorize as factorize  # noqa: F401  # ALIAS
