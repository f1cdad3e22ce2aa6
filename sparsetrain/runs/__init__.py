"""A training run on disk: its folder, checkpoints, metrics, report and export.

This package is internal, and does not import Lightning.
"""
