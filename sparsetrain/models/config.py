from sparsetrain.models.build import config_from_pretrained as continued_config  # noqa: F401  # ALIAS
from sparsetrain.models.build import config_from_settings as model_config  # noqa: F401  # ALIAS
