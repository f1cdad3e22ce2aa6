"""The benchmarks behind `sparsetrain bench` and `sparsetrain probe`. This package is internal.

Each benchmark times our code beside a dense PyTorch baseline in the same process, checks the
results, and returns a `harness.BenchmarkReport`. `models/` measures whole models, and `ops/`
single ops. Each of the two folders keeps what its benchmarks share in `common.py`.
`quality/` trains whole runs, and compares their losses.
"""
