from sparsetrain.bench.models.common import BenchmarkModel as Subject  # noqa: F401  # ALIAS
from sparsetrain.bench.models.common import load_bench_model as load_subject  # noqa: F401  # ALIAS
