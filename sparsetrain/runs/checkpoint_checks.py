from sparsetrain.runs.checkpoint_files import check_belongs_to_run as check_belongs  # noqa: F401  # ALIAS
from sparsetrain.runs.checkpoint_files import check_resumable as check_continues  # noqa: F401  # ALIAS
