"""Loading by name, from a small hub served on the loopback address."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import huggingface_hub
import pytest
import transformers

import jaxmodels as jm
from jaxmodels.checkpoints import hub as hub_module
from jaxmodels.checkpoints.folder import Folder
from tests.common import assert_close, byte_tokenizer, edit_json, mesh, token_ids
from tests.references import run, tiny

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for revision, layers in [("main", 2), ("v1", 1)]:
        tiny(num_hidden_layers=layers).save_pretrained(tmp_path / COMMITS[revision])
        (tmp_path / COMMITS[revision] / "pytorch_model.bin").write_text("a second set")
    state = SimpleNamespace(downloads=[], gated=False, main=tmp_path / COMMITS["main"])
    state.busy, state.waits = [], []  # the statuses of the next answers, and the seconds slept

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = urlparse(self.path).path.removeprefix("/api/models").strip("/").split("/")
            revision = parts[3] if len(parts) > 3 else "main"
            root = tmp_path / COMMITS.get(revision, revision)
            if state.busy:
                self.reply(state.busy.pop(0), state.headers)
            elif parts[:2] != ["org", "model"]:
                self.reply(404, {"X-Error-Code": "RepoNotFound"})
            elif not root.is_dir():
                self.reply(404, {"X-Error-Code": "RevisionNotFound"})
            elif "tree" in parts:
                entries = [
                    {"type": "file", "path": path.name, "size": path.stat().st_size}
                    | {"oid": hashlib.sha1(path.read_bytes()).hexdigest()}
                    for path in root.iterdir()
                ]
                self.reply(200, {}, json.dumps(entries).encode())
            elif "resolve" not in parts:
                files = [{"rfilename": path.name} for path in root.iterdir()]
                info = {"id": "org/model", "sha": root.name, "siblings": files}
                self.reply(200, {}, json.dumps(info).encode())
            elif state.gated:
                self.reply(403, {"X-Error-Code": "GatedRepo"})
            elif not (root / parts[4]).exists():
                self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": root.name})
            else:
                data = (root / parts[4]).read_bytes()
                state.downloads += [parts[4]] if self.command == "GET" else []
                etag = hashlib.sha1(data).hexdigest()
                self.reply(200, {"X-Repo-Commit": root.name, "ETag": etag}, data)

        do_HEAD = do_GET

        def reply(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    state.headers = {}
    monkeypatch.setattr(hub_module, "time", SimpleNamespace(sleep=state.waits.append))
    state.cache, state.stop = tmp_path / "cache", lambda: (server.shutdown(), server.server_close())
    yield state
    state.stop()


def test_only_the_files_in_use_are_downloaded_and_they_serve_without_a_network(hub):
    ids = token_ids(1, 4)
    for online in (True, False):
        for revision, layers in [(None, 2), ("v1", 1)]:
            expected = run(tiny(num_hidden_layers=layers), ids).logits
            assert_close(jm.load("org/model", revision=revision)(ids).logits, expected)
        if online:
            hub.stop()
    assert set(hub.downloads) == {"config.json", "generation_config.json", "model.safetensors"}
    shutil.rmtree(hub.cache)
    with pytest.raises(jm.JaxModelsError, match="Check the name, the network"):
        jm.load("org/model")


def test_a_cache_that_another_tool_filled_in_part_is_not_trusted_offline(hub):
    (hub.main / "modules.json").write_text("[]")
    for file in ("config.json", "generation_config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("org/model", file)
    hub.stop()
    model, doubt = jm.load("org/model"), r"lacks org/model's modules\.json"  # it can still generate
    with pytest.raises(jm.JaxModelsError, match=doubt):
        jm.embed(model, byte_tokenizer(), ["a"])
    with pytest.raises(jm.JaxModelsError, match=doubt):
        jm.load("org/model", architecture="LlamaModel")
    jm.save(model, hub.cache / "copy")
    assert not [*(hub.cache / "copy").glob("modules*")]

    (snapshot,) = hub.cache.glob("*/snapshots/*")
    (snapshot / "generation_config.json").unlink()
    with pytest.raises(jm.JaxModelsError, match=rf"generation_config\.json.* load {snapshot}"):
        jm.load("org/model")
    assert not jm.load(snapshot).generation_config


@pytest.mark.filterwarnings("ignore:.*doesn't use")
def test_a_repository_that_was_downloaded_whole_leaves_no_doubt_offline(hub):
    (hub.main / "generation_config.json").unlink()
    huggingface_hub.snapshot_download("org/model")
    hub.stop()
    for architecture in ("LlamaForCausalLM", "LlamaModel"):
        assert not jm.load("org/model", architecture=architecture).side_files


def test_a_busy_hub_is_asked_again_after_as_long_as_it_says(hub):
    hub.busy, hub.headers = [429, 503], {"Retry-After": "7"}
    assert jm.load("org/model").config.num_hidden_layers == 2
    assert hub.waits == [7, 7]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("cached", ["nothing", "the configs", "everything"])
def test_a_hub_that_stays_busy_is_the_cause_unless_the_cache_has_it_all(hub, status, cached):
    if cached != "nothing":
        jm.load("org/model", abstract=cached == "the configs")
    hub.busy = [status] * 5
    if cached == "everything":
        assert not jm.load("org/model").is_abstract
    else:
        with pytest.raises(jm.JaxModelsError, match=f"kept answering {status}") as caught:
            jm.load("org/model")
        assert "no weights" not in str(caught.value)
    assert hub.waits == [1, 2, 4, 8]


def test_a_download_that_stays_refused_names_the_status(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time", hub_module.time)
    folder = Folder.find("org/model")
    hub.busy = [429] * 100
    with pytest.raises(jm.JaxModelsError, match=r"kept answering 429.*HF_TOKEN"):
        folder.path("model.safetensors")
    assert hub.waits


@pytest.mark.parametrize("case", ["ModelOpt", "FP8 experts", "no config"])
def test_what_can_never_run_is_refused_before_the_weights_are_downloaded(hub, case):
    if case == "ModelOpt":
        stated = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
        (hub.main / "hf_quant_config.json").write_text(json.dumps(stated))
        message = "ModelOpt quantized it to FP8"
    elif case == "FP8 experts":
        blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        config = transformers.MixtralConfig(
            hidden_size=128, intermediate_size=128, num_hidden_layers=1, quantization_config=blocks
        )
        config.save_pretrained(hub.main)
        message = "groups that tp would cut"
    else:
        (hub.main / "config.json").unlink()
        message = "config.json is missing"
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load("org/model", mesh=mesh(2))
    assert "model.safetensors" not in hub.downloads


def test_a_bad_config_is_refused_before_the_weights_are_downloaded(hub):
    edit_json(hub.main / "config.json", hidden_act="mish")
    with pytest.raises(jm.JaxModelsError, match="mish"):
        jm.load("org/model")
    assert "model.safetensors" not in hub.downloads


def test_the_hubs_refusals_are_explained(hub):
    with pytest.raises(jm.JaxModelsError, match="neither a folder nor a model"):
        jm.load("org/modle")
    with pytest.raises(jm.JaxModelsError, match="no revision 'v9'"):
        jm.load("org/model", revision="v9")
    hub.gated = True
    with pytest.raises(jm.JaxModelsError, match=r"gated\. Accept its terms.*HF_TOKEN"):
        jm.load("org/model")
