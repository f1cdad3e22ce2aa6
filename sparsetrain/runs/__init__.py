"""A training run on disk: its folder, checkpoints, metrics, report and export. Internal, and free of Lightning."""
