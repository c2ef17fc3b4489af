"""Starting the server, and stopping it.

Every host makes a `Server`, which compiles. The first then calls `run` with a socket from
`listen`, and the others call `follow`.
"""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import uvicorn

from jaxmodels.engine.engine import Engine, compile_gradually, requests_of
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.serving.access import Access, is_loopback
from jaxmodels.serving.app import Api
from jaxmodels.serving.dispatcher import Dispatcher
from jaxmodels.serving.embeddings import Embeddings
from jaxmodels.serving.intake import Intake, prepare_for_serving
from jaxmodels.serving.metrics import Metrics
from jaxmodels.serving.reranking import Reranking
from jaxmodels.serving.served_models import AdapterFolder, ServedModels
from jaxmodels.serving.worker import Result, Stop, Worker
from jaxmodels.tasks.embedding import is_reranker

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise JaxModelsError(
            f"Can't listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # send each token at once
    return listener


class Server:
    """`engine` is None for a model that doesn't generate.

    `names` are the model's and then its adapters'.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        engine: Engine | None,
        names: list[str],
        adapter_folder: AdapterFolder | None = None,
    ) -> None:
        prepare_for_serving(tokenizer, chats=False)
        self._tokenizer = tokenizer
        self._adapter_folder = adapter_folder
        self._engine = engine
        self._names = names
        encoder_class = Reranking if is_reranker(model) else Embeddings
        self._encoder = None if isinstance(model, Seq2SeqLM) else encoder_class(model, tokenizer)
        if engine is None:
            assert self._encoder is not None
            self._encoder.compile()
        else:
            compile_gradually(engine)
            for adapter in (None, *names[1:]):
                prepare_for_serving(requests_of(engine).tokenizer_for(adapter), chats=True)
        self._worker = Worker(engine, self._encoder, jax.process_count())

    def follow(self) -> None:
        """Do the first host's work in step with it, until it says to stop."""
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        self._worker.run(lambda results: None, is_first_host=False)

    def run(
        self,
        listener: socket.socket,
        api_key: str | None,
        max_queue: int,
        on_ready: Callable[[], None],
    ) -> None:
        """Serve until SIGTERM or Ctrl-C, after which the accepted requests still finish."""
        engine = self._engine
        if engine is None:
            intake = None
            batch_size = 1
        else:
            intake = Intake(requests_of(engine), engine.batch_size)
            batch_size = engine.batch_size
        dispatcher = Dispatcher(self._worker, capacity=batch_size + max_queue)
        access = Access(api_key, is_local=is_loopback(listener.getsockname()[0]))
        models = ServedModels(self._names, self._adapter_folder, dispatcher, intake)
        api = Api(
            models, self._tokenizer, access, dispatcher, intake, self._encoder, Metrics(engine)
        )
        http = uvicorn.Server(uvicorn.Config(api.app(), log_level="warning", lifespan="off"))
        for number in _STOP_SIGNALS:  # uvicorn raises the signal again once it is done
            signal.signal(number, http.handle_exit)

        asyncio.run(self._serve(http, listener, dispatcher, on_ready))
        if intake is not None:
            intake.close()
        if dispatcher.failure is not None:
            raise dispatcher.failure

    async def _serve(
        self,
        http: uvicorn.Server,
        listener: socket.socket,
        dispatcher: Dispatcher,
        on_ready: Callable[[], None],
    ) -> None:
        """Run the HTTP server on this event loop, and the worker on a thread beside it."""
        loop = asyncio.get_running_loop()

        def deliver(results: list[Result]) -> None:
            loop.call_soon_threadsafe(dispatcher.deliver, results)

        def work() -> None:
            try:
                self._worker.run(deliver)
            except Exception as error:
                http.should_exit = True
                loop.call_soon_threadsafe(dispatcher.fail, error)

        thread = threading.Thread(target=work)
        thread.start()
        try:
            on_ready()
            await http.serve([listener])
        finally:
            self._worker.send(Stop())
            await asyncio.to_thread(thread.join)
