"""Telling a user's code from the package's."""

import inspect

from flax import nnx


def is_ours(definition: object) -> bool:
    """Whether a class or a function is defined in this package."""
    return str(definition.__module__).partition(".")[0] == "jaxmodels"


def has_users_code(value: object) -> bool:
    """Whether a module, or anything that it holds, is of a user's class or a user's function."""
    if isinstance(value, nnx.Module):
        is_known = is_ours(type(value)) or type(value) in (nnx.List, nnx.Dict)
        return not is_known or any(map(has_users_code, vars(value).values()))
    if type(value) is dict:
        return any(map(has_users_code, value.values()))
    if type(value) is list or type(value) is tuple:
        return any(map(has_users_code, value))
    return inspect.isfunction(value) and not is_ours(value)
