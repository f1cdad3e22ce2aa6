from sparsetrain.models.load import read_tokenizer  # noqa: F401  # ALIAS
