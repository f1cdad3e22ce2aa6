"""Benchmarks of whole models: training steps, Shampoo, forward passes, decoding and GPTQ."""
