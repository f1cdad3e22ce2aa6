from sparsetrain.models.load import open_stored_tensors as open_stored  # noqa: F401  # ALIAS
