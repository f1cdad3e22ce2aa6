"""Other spellings that flags and config keys take for the same thing."""

_DTYPES = {"float64": "fp64", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def short_dtype(name: str) -> str:
    """Our name for one of torch's. Any other stays as it is."""
    return _DTYPES.get(name, name)
