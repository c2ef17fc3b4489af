"""Real server processes, on loopback ports that the system picks."""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

# The client calls /v1/completions deprecated, but evaluation harnesses depend on it.
OLD_ROUTE = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Server:
    def __init__(self, process, key):
        self.process, line = process, next((line for line in process.stdout if "Ready" in line), "")
        assert "Ready at http://127.0.0.1:" in line, process.errors()
        self.url, self.key = line.split()[-1], key
        self.port = int(self.url.removesuffix("/v1").rpartition(":")[2])
        self.client = openai.OpenAI(
            base_url=self.url, api_key=key or "none", max_retries=0, timeout=120
        )

    def send(self, path, body=None, **headers):
        """The status and the body. Bytes are sent as they are."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {self.key}"} | headers
        request = urllib.request.Request(self.url.removesuffix("/v1") + path, data, headers)
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)["error"]

    def metrics(self):
        families = text_string_to_metric_families(self.send("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {each.name.removeprefix("jaxmodels_"): each.value for each in samples}

    def wait_until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition(metrics := self.metrics()):
            assert time.monotonic() < deadline, metrics
            time.sleep(0.02)
        return metrics

    def wait_until_idle(self):
        return self.wait_until(lambda m: m["free_pages"] == m["pages"] and not m["waiting"])


# A server compiles every shape of step before it is ready, and most tests don't depend on which.
WITH_FEW_SHAPES = """
from jaxmodels.cli import main
from jaxmodels.engine.engine import Engine
from tests.engine.common import few_step_shapes

Engine._step_shapes = few_step_shapes
main()
"""


@contextmanager
def started(model, *flags, few_shapes=False, setup="", **variables):
    program = ["-c", setup + WITH_FEW_SHAPES] if few_shapes else ["-m", "jaxmodels"]
    command = [sys.executable, *program, "serve", str(model), "--port=0", *flags]
    options = {"env": os.environ | variables, "stdout": subprocess.PIPE, "text": True}
    options["cwd"] = Path(__file__).parents[2]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, **options) as process,
    ):
        process.errors = Path(log.name).read_text
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(model, *flags, key=None, few_shapes=False, setup=""):
    keys = [f"--api-key={key}"] if key else []
    flags = ["--dtype=float32", "--name=tiny", *keys, *flags]
    with started(model, *flags, few_shapes=few_shapes, setup=setup) as process:
        yield Server(process, key)
