"""The presets: each YAML file in this folder is a config that `sparsetrain train NAME` takes."""
