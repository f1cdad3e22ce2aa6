# ruff: noqa
# fmt: off
from sparsetrain.compress.quantization.grid import QuantizationGrid as Grid  # noqa: F401  # ALIAS
from sparsetrain.compress.quantization.grid import QuantizationScheme as Scheme  # noqa: F401  # ALIAS
from sparsetrain.compress.quantization.grid import min_max_grid as spanning_grid  # noqa: F401  # ALIAS
