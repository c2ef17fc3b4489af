"""Running a user's module: for `--import`, whose `jm.register` calls take effect, or a function."""

import inspect
import sys
import traceback
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from jaxmodels.errors import JaxModelsError, unknown


def import_user_module(name: str, flag: str = "--import") -> ModuleType:
    """`name` is a .py file, or a module that is installed or in the working folder."""
    is_file = name.endswith(".py")
    if is_file and not Path(name).is_file():
        raise JaxModelsError(f"{flag}: there is no file {name}.")
    if not is_file and not all(part.isidentifier() for part in name.split(".")):
        raise JaxModelsError(f"{flag} takes a module's name or a .py file, not {name!r}.")
    try:
        if is_file:
            return _import_file(Path(name).resolve())
        _search_in(Path.cwd())
        return import_module(name)
    except Exception as error:  # a module is a program, and can raise anything
        raise JaxModelsError(f"{flag} {name} failed{_where(error)}: {_what(error)}") from None


def user_function(flag: str, place: str) -> Callable[..., object]:
    """`place` is like "rewards.py:is_correct"."""
    source, _, name = place.rpartition(":")
    if not source or not name.isidentifier():
        raise JaxModelsError(f"{flag} takes FILE:FUNCTION, like tasks.py:check, not {place!r}.")
    members = vars(import_user_module(source, flag))
    if not callable(members.get(name)):
        functions = [key for key, member in members.items() if inspect.isfunction(member)]
        raise JaxModelsError(f"{flag} {source}: {unknown('the function', name, functions)}.")
    return members[name]


@cache  # several flags may name one file
def _import_file(path: Path) -> ModuleType:
    _search_in(path.parent)  # so that it can import the files beside it
    module_name = path.stem
    known = find_spec(module_name) if module_name.isidentifier() else None
    if known is not None and known.origin is not None and Path(known.origin).resolve() == path:
        return import_module(module_name)
    # Its name is another module's, as for tokenize.py, or no module's, as for my-model.py.
    spec = spec_from_file_location(f"_imported_{module_name}", path)
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look there
    spec.loader.exec_module(module)
    return module


def _search_in(folder: Path) -> None:
    """Last, so that a file there can't take the place of a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _where(error: Exception) -> str:
    """The innermost line that a module ran while it was being imported."""
    frames = traceback.extract_tb(error.__traceback__)
    in_modules = [frame for frame in frames if frame.name == "<module>"]
    if not in_modules:
        return ""
    return f" at line {in_modules[-1].lineno} of {in_modules[-1].filename}"


def _what(error: Exception) -> str:
    return str(error) if isinstance(error, JaxModelsError) else f"{type(error).__name__}: {error}"
