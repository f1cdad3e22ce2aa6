from compress_cases import ReferenceThresholds as ByTheBook  # noqa: F401  # ALIAS
