"""Starting the server, and stopping it."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import uvicorn

from jaxmodels.engine.engine import Engine, requests_of
from jaxmodels.errors import JaxModelsError
from jaxmodels.serving.access import Access, is_loopback
from jaxmodels.serving.app import Api
from jaxmodels.serving.embeddings import Embeddings
from jaxmodels.serving.exchange import Exchange
from jaxmodels.serving.intake import Intake
from jaxmodels.serving.metrics import Metrics
from jaxmodels.serving.reranking import Reranking
from jaxmodels.serving.worker import STOP, Worker
from jaxmodels.tasks.embedding import is_reranker
from jaxmodels.text.special_tokens import SpecialTokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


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
        _prepare_for_serving(tokenizer)
        self._names = names
        self._encoder = (Reranking if is_reranker(model) else Embeddings)(model, tokenizer)
        if engine is None:
            self._encoder.compile()
        else:
            engine.compile()
            for adapter in (None, *names[1:]):
                chat_tokenizer = requests_of(engine).tokenizer_for(adapter)
                _prepare_for_serving(chat_tokenizer)
                SpecialTokens(chat_tokenizer).warm_up()
        self._worker = Worker(engine, self._encoder, jax.process_count())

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
        intake = None if engine is None else Intake(requests_of(engine), engine.batch_size)
        access = Access(api_key, is_local=is_loopback(listener.getsockname()[0]))
        api = Api(self._names, access, exchange, intake, self._encoder, Metrics(engine))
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
        if intake is not None:
            intake.close()
        if exchange.failure is not None:
            raise exchange.failure


def _prepare_for_serving(tokenizer: "PreTrainedTokenizerBase") -> None:
    tokenizer.split_special_tokens = False  # those of a raw prompt count, unlike a message's
    tokenizer.encode("")  # its first call changes its settings, which threads can't do safely
