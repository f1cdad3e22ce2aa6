from sparsetrain.data.corpus import TextStream as Text  # noqa: F401  # ALIAS
