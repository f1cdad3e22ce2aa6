from sparsetrain.training.module import lr_factor  # noqa: F401  # ALIAS
