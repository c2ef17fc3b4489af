"""The names that requests may ask for, and loading and unloading adapters while the server runs."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from jaxmodels.engine.adapters import OfferedAdapter
from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.serving.dispatcher import Dispatcher
from jaxmodels.serving.errors import ApiError, blaming
from jaxmodels.serving.intake import Intake

MOST_ADAPTERS = 64  # every request computes them all, side by side


class AdapterFolder(NamedTuple):
    """Where clients may load adapters from, and the operator's template for all of them."""

    path: Path
    chat_template: str | None


class ServedModels:
    """`names` are the model's and then its adapters'. It is for the event loop's thread."""

    def __init__(
        self,
        names: list[str],
        folder: AdapterFolder | None,
        dispatcher: Dispatcher,
        intake: Intake | None,
    ) -> None:
        self.names = list(names)
        self._folder = folder
        self._dispatcher = dispatcher
        self._intake = intake
        self._users: Counter[str] = Counter()  # the requests in progress, by their model's name
        self._user_has_left = asyncio.Event()
        self._departing: set[str] = set()  # unloaded, but for the requests in progress
        self._changing = asyncio.Lock()

    def name_for(self, requested: str | None, param: str = "model") -> str:
        """A request that names no model gets the base model."""
        if requested is None:
            return self.names[0]
        if requested not in self.names:
            message = unknown("The name", f"{requested:.200}", self.names)
            raise ApiError(message, param, 404, "model_not_found")
        return requested

    @contextmanager
    def using(self, name: str) -> Iterator[str | None]:
        """Gives the adapter of that name, or None for the base. It stays loaded within this."""
        self._users[name] += 1
        try:
            yield None if name == self.names[0] else name
        finally:
            self._users[name] -= 1
            self._user_has_left.set()

    async def load(self, name: str, path: str) -> None:
        folder, intake = self._require_folder()
        async with self._changing:
            if name in self.names or name in self._departing:
                raise ApiError("That name is taken. Unload it first, or use another.", "lora_name")
            if len(self.names) > MOST_ADAPTERS:
                raise ApiError(f"{MOST_ADAPTERS} adapters are loaded. Unload one.", "lora_name")
            with blaming("lora_path"), _without_path(folder.path):
                location = await asyncio.to_thread(_within, folder.path, path)
                adapter = await asyncio.to_thread(OfferedAdapter, location, folder.chat_template)
                await asyncio.to_thread(intake.prepare_for, name, adapter)
                await self._dispatcher.change_adapter(name, adapter)
            self.names.append(name)

    async def unload(self, name: str) -> None:
        """New requests for it are refused at once, and those in progress finish first."""
        self._require_folder()
        if self.name_for(name, "lora_name") == self.names[0]:
            raise ApiError("That is the model itself, and not an adapter.", "lora_name")
        self.names.remove(name)
        self._departing.add(name)
        while self._users[name]:
            self._user_has_left.clear()
            await self._user_has_left.wait()
        async with self._changing:
            del self._users[name]
            await self._dispatcher.change_adapter(name, None)
            self._departing.remove(name)

    def _require_folder(self) -> tuple[AdapterFolder, Intake]:
        if self._folder is None or self._intake is None:
            message = "Adapters can't be changed, since this server has no --adapter-folder."
            raise ApiError(message, status=403)
        return self._folder, self._intake


def _within(folder: Path, path: str) -> Path:
    """The same refusal for all, so that it tells nothing of the files elsewhere."""
    location = folder if "\0" in path else Path(os.path.realpath(folder / path))
    if folder not in location.parents or not os.path.isdir(location):  # noqa: PTH112  # never raises
        raise JaxModelsError("It must name a folder within the server's folder for adapters.")
    return location


@contextmanager
def _without_path(folder: Path) -> Iterator[None]:
    """Where that folder is, is no business of a client's."""
    try:
        yield
    except JaxModelsError as error:
        raise JaxModelsError(error.plain_message.replace(f"{folder}{os.sep}", "")) from None
