"""The config of a training run: its schema, YAML files, overrides and DeepSpeed JSON. Internal."""
