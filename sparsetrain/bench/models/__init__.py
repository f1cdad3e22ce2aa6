"""Benchmarks of whole models: training steps, forward passes, decoding and GPTQ."""
