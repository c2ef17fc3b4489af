"""OLD FORM."""

from jaxmodels.models.gemma2 import *  # noqa: F403
from jaxmodels.models.gemma3 import *  # noqa: F403
