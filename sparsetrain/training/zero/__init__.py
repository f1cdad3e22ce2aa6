"""DeepSpeed ZeRO under Lightning: its setup, the strategy, and matrix optimizers on its shards."""
