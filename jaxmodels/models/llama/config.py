"""OLD FORM."""

from jaxmodels.modeling.standard_decoder import StandardConfig as LlamaLikeConfig
from jaxmodels.models.llama import LlamaConfig

__all__ = ["LlamaConfig", "LlamaLikeConfig"]
