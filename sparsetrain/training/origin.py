from sparsetrain.training.inputs import RunInputs as Origin  # noqa: F401  # ALIAS
