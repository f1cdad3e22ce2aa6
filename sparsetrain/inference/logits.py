from sparsetrain.inference.evaluate import summed_loss  # noqa: F401  # ALIAS
