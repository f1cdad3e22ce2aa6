"""Benchmarks of whole models: training steps, optimizers, forward passes, decoding and GPTQ."""
