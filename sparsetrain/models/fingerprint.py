from sparsetrain.models.streamed import model_fingerprint as fingerprint  # noqa: F401  # ALIAS
