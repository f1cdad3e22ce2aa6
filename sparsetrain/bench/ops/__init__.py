"""Benchmarks of single ops, and the probe that fills the atlas."""
