"""The flag `--import`: running a user's module, so that its `jm.register` calls take effect."""

import sys
import traceback
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

from jaxmodels.errors import JaxModelsError


def import_user_module(name: str) -> None:
    """`name` is a .py file, or a module that is installed or in the working folder."""
    is_file = name.endswith(".py")
    if is_file and not Path(name).is_file():
        raise JaxModelsError(f"--import: there is no file {name}.")
    if not is_file and not all(part.isidentifier() for part in name.split(".")):
        raise JaxModelsError(f"--import takes a module's name or a .py file, not {name!r}.")
    try:
        if is_file:
            _import_file(Path(name).resolve())
        else:
            _search_in(Path.cwd())
            import_module(name)
    except Exception as error:  # a module is a program, and can raise anything
        raise JaxModelsError(f"--import {name} failed{_where(error)}: {_what(error)}") from None


def _import_file(path: Path) -> None:
    _search_in(path.parent)  # so that it can import the files beside it
    module_name = path.stem
    known = find_spec(module_name) if module_name.isidentifier() else None
    if known is not None and known.origin is not None and Path(known.origin).resolve() == path:
        import_module(module_name)
        return
    # Its name is another module's, as for tokenize.py, or no module's, as for my-model.py.
    spec = spec_from_file_location(f"_imported_{module_name}", path)
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look there
    spec.loader.exec_module(module)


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
