"""Moved to `user_code`."""

from jaxmodels.modeling.user_code.call import overrides_its_call as overrides_its_call
from jaxmodels.modeling.user_code.detection import is_ours as is_ours
from jaxmodels.modeling.user_code.refusals import require_no_override as require_no_override
