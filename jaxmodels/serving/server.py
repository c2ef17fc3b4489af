"""Starting the server, and stopping it."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import uvicorn

from jaxmodels.errors import JaxModelsError
from jaxmodels.inference.engine import Engine
from jaxmodels.inference.grammar import token_trie
from jaxmodels.inference.requests import Requests
from jaxmodels.serving.app import Api
from jaxmodels.serving.embeddings import Embeddings
from jaxmodels.serving.exchange import Exchange
from jaxmodels.serving.intake import Intake
from jaxmodels.serving.metrics import Metrics
from jaxmodels.serving.worker import STOP, Worker


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise JaxModelsError(
            f"Can't listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or tokens wait for company
    return listener


class Server:
    """It is compiled once it is made. `engine` is None for a model that doesn't generate.

    `names` are the model's and then its adapters'.
    """

    def __init__(self, model: Any, tokenizer: Any, engine: Engine | None, names: list[str]) -> None:
        # Messages' special tokens then stay text, while those of a raw prompt still count.
        tokenizer.split_special_tokens, tokenizer.sanitize_control_tokens = False, True
        tokenizer.encode("")  # its first call changes its settings, which threads can't do safely
        self._names, self._intake = names, None
        self._embeddings = Embeddings(model, tokenizer)
        if engine is None:
            self._embeddings.compile()
        else:
            engine.compile()
            self._intake = Intake(Requests(model, tokenizer, names[1:], engine.max_length))
            with suppress(JaxModelsError):  # it is reported to the requests that need it
                token_trie(tokenizer, model.config.vocab_size)
        self._worker = Worker(engine, self._embeddings, jax.process_count())

    def follow(self) -> None:
        """On any host but the first, which will say when to stop."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        self._worker.run(lambda results: None, is_first=False)

    def run(
        self, listener: socket.socket, api_key: str | None, max_queue: int, ready: Callable
    ) -> None:
        """Until SIGTERM or Ctrl-C, after which the requests that it has accepted still finish."""
        engine = self._worker.engine
        exchange = Exchange(self._worker, max_queue + (engine.batch_size if engine else 1))
        api = Api(self._names, api_key, exchange, self._intake, self._embeddings, Metrics(engine))
        http = uvicorn.Server(uvicorn.Config(api.app(), log_level="warning", lifespan="off"))
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises it again once it is done
            signal.signal(number, http.handle_exit)

        def work(tell: Callable) -> None:
            try:
                self._worker.run(partial(tell, exchange.deliver))
            except Exception as error:
                http.should_exit = True
                tell(exchange.fail, error)

        async def serve() -> None:
            thread = threading.Thread(
                target=work, args=[asyncio.get_running_loop().call_soon_threadsafe]
            )
            thread.start()
            try:
                ready()
                await http.serve([listener])
            finally:
                self._worker.send(STOP)
                await asyncio.to_thread(thread.join)

        asyncio.run(serve())
        if exchange.failure is not None:
            raise exchange.failure
