from sparsetrain.models.files import as_user_error as explaining  # noqa: F401  # ALIAS
from sparsetrain.models.files import diagnose_files as naming_the_file  # noqa: F401  # ALIAS
