"""The names of dtypes in flags and config keys. This is apart from `devices` to avoid torch."""

_SHORT_NAMES = {"float64": "fp64", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def short_dtype(name: str) -> str:
    """Shorten torch's name for a dtype, such as "bfloat16" to "bf16". Other names are unchanged."""
    return _SHORT_NAMES.get(name, name)
