"""DeepSpeed ZeRO under Lightning."""
