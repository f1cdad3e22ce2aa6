from sparsetrain.ops.ffn.interface import FfnOutput as FfnOutput  # ALIAS
from sparsetrain.ops.ffn.interface import FfnWeights as Block  # noqa: F401  # ALIAS
from sparsetrain.ops.ffn.interface import saved_capacity as kept_capacity  # noqa: F401  # ALIAS
