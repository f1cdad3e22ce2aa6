"""The config of a training run: its schema, YAML files and overrides, and DeepSpeed's JSON. Internal."""
