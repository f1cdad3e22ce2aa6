# ruff: noqa  # ALIAS
# fmt: off  # ALIAS
from sparsetrain.ops.ffn.backends.gpu_weights import cast_down_by_neuron as down_by_neuron  # ALIAS
from sparsetrain.ops.ffn.backends.gpu_weights import cast_gate_and_up as inward_weights  # ALIAS
from sparsetrain.ops.ffn.backends.gpu_weights import weight_gradients as block_gradients  # ALIAS
