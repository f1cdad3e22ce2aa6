from sparsetrain.models.thresholds import SkippedWeightCounter as Tally  # noqa: F401  # ALIAS
from sparsetrain.models.thresholds import threshold_hooks as applying  # noqa: F401  # ALIAS
