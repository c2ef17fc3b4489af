"""Models, adapters, data and runs in buckets: s3:// on a local server, and gs:// in memory."""

# ruff: noqa: F811 (the fixtures are imported)
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import fsspec
import jax
import numpy as np
import pytest
import transformers
from fsspec.registry import _registry
from PIL import Image

import jaxmodels as jm
from jaxmodels.analysis.verifying.reference import open_reference
from jaxmodels.cli import main
from jaxmodels.data.rows import Rows
from jaxmodels.images import open_image
from jaxmodels.locations import locks
from jaxmodels.locations.bucket import BucketPath
from jaxmodels.locations.paths import resolve
from jaxmodels.training.output import OutputFolder
from tests.buckets import (  # noqa: F401
    _bucket_settings,
    _s3_server,
    copy_to_bucket,
    copy_to_disk,
    gs,
    names_in,
    s3,
    write,
)
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import tiny

IDS = token_ids(1, 4)
SMALL = {"vocab_size": 259, "num_hidden_layers": 1}
ROWS = [{"prompt": f"{n} ", "completion": "abcdefg"[n % 7 :]} for n in range(8)]
JSONL = "\n".join(map(json.dumps, ROWS)).encode()
OPTIONS = {"steps": 6, "batch_size": 4, "save_every": 2, "learning_rate": 1e-2, "eval_fraction": 0}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]


@pytest.fixture(params=["gs", slow("s3")])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def model():
    return jm.load(tiny(**SMALL))


@pytest.fixture(scope="module")
def unbroken(model):
    return jm.finetune(model, byte_tokenizer(), ROWS, **OPTIONS)


@pytest.fixture(autouse=True)
def _nothing_lands_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield
    assert not [*(tmp_path / "cwd").iterdir()]


def plus(model, number):
    return jax.tree.map(lambda x: np.asarray(x) + number, model)


def has_weights(model, weights):
    ours = model.state_dict()
    return all(np.array_equal(ours[name], weights[name]) for name in ours)


def test_a_saved_model_is_a_plain_folder_that_loads_exports_and_is_planned(bucket, model, tmp_path):
    address = f"{bucket}/run [1]"  # no pattern
    jm.save(model, Path(address), tokenizer=byte_tokenizer(), max_shard_size="50KB")
    assert not [name for name in names_in(address) if name.startswith(".")]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        copy_to_disk(address, tmp_path / "a")
    )
    assert has_weights(model, theirs.state_dict())
    assert has_weights(jm.load(f"{address}/", mesh=mesh(2)), theirs.state_dict())

    tokenizer = jm.load_tokenizer(address)
    assert tokenizer.encode("Hi") == byte_tokenizer().encode("Hi")
    assert tokenizer.name_or_path == address  # where a save copies its files from
    jm.export(address, f"{bucket}/half", dtype="float16")
    assert jm.load(f"{bucket}/half").dtype == np.float16
    assert "tokenizer.json" in names_in(f"{bucket}/half")
    plans = [
        jm.plan(each, devices=1) for each in (address, f"{address}/config.json", tmp_path / "a")
    ]
    assert len({str(plan).partition("\n")[2] for plan in plans}) == 1


def test_saving_again_replaces_the_model_and_its_cached_copy_and_keeps_other_files(
    bucket, model, tmp_path
):
    write(f"{bucket}/README.md", b"mine")
    for number, size in [(1, "50KB"), (2, "1GB"), (3, "1GB")]:
        jm.save(plus(model, number), bucket, max_shard_size=size)
        assert has_weights(jm.load(bucket), plus(model, number).state_dict())
    assert names_in(bucket) == [
        *("README.md", "config.json", "generation_config.json", "model.safetensors")
    ]
    assert len([*(tmp_path / "cache").rglob("model.safetensors")]) == 1
    with pytest.raises(jm.JaxModelsError, match="both a whole model and a LoRA adapter"):
        jm.save_lora(jm.add_lora(model, rank=2), bucket)


def test_a_file_is_downloaded_once_and_weights_only_when_they_are_needed(gs, model, monkeypatch):
    jm.save(model, gs)
    downloads, download = [], BucketPath.download
    monkeypatch.setattr(
        BucketPath,
        "download",
        lambda path, *args: (downloads.append(path.name), download(path, *args)),
    )
    jm.load(gs, abstract=True)
    assert downloads == ["config.json", "generation_config.json"]
    for _ in range(2):
        jm.load(gs)
    assert downloads[2:] == ["model.safetensors"]


def test_an_adapter_finds_its_base_in_a_bucket(gs, model):
    adapted = jm.add_lora(model, rank=2)
    lora, rest = jm.split_trainable(adapted, "lora")
    adapted = jm.join_trainable(plus(lora, 0.1), rest)
    jm.save(model, f"{gs}/base")
    jm.save_lora(adapted, f"{gs}/adapter", base_model=Path(f"{gs}/base"))
    for loaded in (jm.load(f"{gs}/adapter"), jm.load_lora(model, f"{gs}/adapter")):
        assert has_weights(loaded, adapted.state_dict())


class Killed(BaseException):
    pass


@contextmanager
def killed_at(change, monkeypatch):
    """That change to a bucket isn't made, and no request after it, so nothing is cleaned up."""
    changes, client, is_dead = itertools.count(), BucketPath._client, []

    def dying(path, action):
        is_change = action in ("written", "deleted") and path.name != ".jaxmodels-saving"
        if is_change and next(changes) == change:
            is_dead.append(True)
        if is_dead and path.name != ".jaxmodels-saving":
            raise Killed
        return client(path, action)

    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(BucketPath, "_client", dying)
        yield is_dead


@pytest.mark.parametrize("scheme", [slow("gs"), exhaustive("s3")])
def test_a_kill_at_any_request_leaves_the_old_model_or_the_new_one(
    scheme, request, model, tmp_path, monkeypatch
):
    bucket, new, seen = request.getfixturevalue(scheme), plus(model, 1), []
    for change in itertools.count():
        address = f"{bucket}/{change}"
        jm.save(model, address, max_shard_size="60KB")
        with killed_at(change, monkeypatch) as was_killed:
            jm.save(new, address, max_shard_size="60KB")
        loaded = jm.load(address)
        seen.append(has_weights(loaded, new.state_dict()))
        assert seen[-1] or has_weights(loaded, model.state_dict())

        plain = copy_to_disk(address, tmp_path / str(change))  # as other programs find it
        if (plain / "config.json").exists():
            assert any(has_weights(jm.load(plain), m.state_dict()) for m in (model, new))
        jm.save(plus(model, 2), address)
        assert names_in(address) == ["config.json", "generation_config.json", "model.safetensors"]
        if not was_killed:
            break
    assert seen == sorted(seen)
    assert min(seen.count(False), seen.count(True)) > 3


def test_a_commit_whose_files_were_deleted_by_hand_costs_nothing_more(gs, model, monkeypatch):
    jm.save(model, gs)
    with killed_at(4, monkeypatch):  # just after three files and the commit
        jm.save(plus(model, 1), gs)
    (resolve(gs) / ".jaxmodels-new").remove_folder()
    for call in (lambda: jm.load(gs), lambda: jm.save(model, gs)):
        with pytest.raises(jm.JaxModelsError, match=r"Delete gs://bucket/\.jaxmodels-commit"):
            call()
    (resolve(gs) / ".jaxmodels-commit.json").unlink()
    assert has_weights(jm.load(gs), model.state_dict())


def test_a_first_save_that_is_killed_is_absent(gs, model, monkeypatch):
    with killed_at(2, monkeypatch):
        jm.save(model, f"{gs}/new")
    with pytest.raises(jm.JaxModelsError, match=r"There is no folder gs://bucket/new\."):
        jm.load(f"{gs}/new")


@pytest.mark.slow
def test_saves_to_one_folder_take_turns(s3, model):
    models = [plus(model, number) for number in range(3)]
    with ThreadPoolExecutor(3) as pool:
        [*pool.map(lambda each: jm.save(each, f"{s3}/m", max_shard_size="50KB"), models)]
    assert sum(has_weights(jm.load(f"{s3}/m"), each.state_dict()) for each in models) == 1
    assert not [name for name in names_in(f"{s3}/m") if name.startswith(".")]


def test_a_living_run_keeps_its_folder_and_one_that_lost_it_writes_no_more(gs, model):
    with closing(OutputFolder(gs, None)) as first:
        with pytest.raises(jm.JaxModelsError, match="Another run is writing to gs://bucket"):
            OutputFolder(gs, None)
        while first._lock._renewer.is_alive():
            write(f"{gs}/.jaxmodels-training", b"another's token")
            first._lock._renewer.join(0.2)
        with pytest.raises(jm.JaxModelsError, match="Another process took over"):
            first.save_whole_model(model, None)
    assert names_in(gs) == [".jaxmodels-training"]


def test_rows_come_from_a_bucket_with_the_pictures_beside_them(bucket, tmp_path):
    Image.new("RGB", (3, 2), "red").save(tmp_path / "red.png")
    write(f"{bucket}/data/pictures/red.png", (tmp_path / "red.png").read_bytes())
    table = write(f"{bucket}/data/a.csv", b"image,caption\npictures/red.png,Red\n")
    ((place, row),) = Rows(table)
    assert place == f"Line 2 of {table}"
    assert open_image("The image", row["image"]).getpixel((0, 0)) == (255, 0, 0)
    with pytest.raises(jm.JaxModelsError, match=f"There is no file {bucket}/b.csv"):
        Rows(f"{bucket}/b.csv")


@pytest.mark.slow
def test_commands_read_and_write_there(gs, model, tmp_path, capsys):
    jm.save(model, f"{gs}/model", tokenizer=byte_tokenizer())
    texts = write(f"{gs}/texts.txt", b"one\ntwo\n")
    main(["embed", f"{gs}/model", f"--file={texts}", f"--output={gs}/out/v.npy", "--dtype=float32"])
    vectors = np.load(copy_to_disk(f"{gs}/out", tmp_path) / "v.npy")
    assert_close(vectors, jm.embed(model, byte_tokenizer(), ["one", "two"]))
    reference = open_reference(f"{gs}/model", model, None)  # which `verify` compares with
    assert has_weights(model, reference.state_dict())


KILLED_WHILE_UPLOADING = """
import os, signal, sys
from jaxmodels.cli import main
from jaxmodels.locations.bucket import BucketPath

upload = BucketPath.upload


def upload_or_die(path, source):
    if path.key.endswith(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
    upload(path, source)


BucketPath.upload = upload_or_die
main(sys.argv[2:])
"""


def assert_is_the_unbroken_run(address, unbroken, tmp_path, atol=0):
    weights = jm.load(address).state_dict()
    jax.tree.map(lambda a, b: assert_close(a, b, atol), weights, unbroken.model.state_dict())
    lines = (copy_to_disk(address, tmp_path / "result") / "metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    assert_close(np.array(losses), [record["loss"] for record in unbroken.metrics], atol)
    assert sorted(os.listdir(tmp_path / "result" / "training-state")) == ["4", "6"]  # noqa: PTH208
    assert not [name for name in names_in(address) if name.startswith(".")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dying_at", "resumed"),
    [("4/about/metadata", "after step 2"), exhaustive("/config.json", "its 6")],
)
def test_a_run_that_is_killed_while_it_saves_resumes_to_the_same_weights(
    s3, model, unbroken, tmp_path, capsys, monkeypatch, dying_at, resumed
):
    jm.save(model, f"{s3}/model", tokenizer=byte_tokenizer())
    command = ["finetune", f"{s3}/model", write(f"{s3}/rows.jsonl", JSONL), f"--output={s3}/run"]
    command += [*FLAGS, "--dtype=float32"]
    process = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_UPLOADING, dying_at, *command],
        capture_output=True,
        text=True,
    )
    assert process.returncode == -signal.SIGKILL, process.stderr
    assert any(name.startswith("training-state/4/arrays") for name in names_in(f"{s3}/run"))
    monkeypatch.setattr(locks, "RENEWALS_MISSED", 3)
    main(command)
    assert resumed in capsys.readouterr().err
    assert_is_the_unbroken_run(f"{s3}/run", unbroken, tmp_path)


@pytest.mark.slow
def test_a_run_moves_between_a_disk_and_a_bucket_and_to_another_mesh(gs, model, unbroken, tmp_path):
    def train(model, output, stop_at=None):
        def callback(record):
            if record["step"] == stop_at:
                raise Killed

        with suppress(Killed):
            jm.finetune(model, byte_tokenizer(), ROWS, output=output, callback=callback, **OPTIONS)

    train(model, gs, stop_at=3)
    train(model, copy_to_disk(gs, tmp_path / "disk"), stop_at=5)
    train(jm.reshard(model, mesh(3)), copy_to_bucket(tmp_path / "disk", f"{gs}/back"))
    assert_is_the_unbroken_run(f"{gs}/back", unbroken, tmp_path, atol=2e-4)


@pytest.mark.exhaustive
def test_two_hosts_with_no_folder_in_common_save_and_resume(s3, model, tmp_path):
    jm.save(model, f"{s3}/model", tokenizer=byte_tokenizer())
    command = ["finetune", f"{s3}/model", write(f"{s3}/rows.jsonl", JSONL), f"--output={s3}/run"]
    command += [
        *FLAGS,
        "--dtype=float32",
        "--tp=2",
        "--fsdp=2",
        "--schedule=constant",
        "--warmup=0",
    ]
    for steps in (4, 6):
        with socket.create_server(("127.0.0.1", 0)) as free:
            hosts = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--hosts=2"]
        start = [sys.executable, "-m", "jaxmodels", *command, f"--steps={steps}", *hosts]
        processes = [subprocess.Popen([*start, f"--host-index={index}"]) for index in range(2)]
        try:
            assert [process.wait(timeout=300) for process in processes] == [0, 0]
        finally:
            for process in processes:
                process.kill()
    expected = jm.finetune(model, byte_tokenizer(), ROWS, **OPTIONS, schedule="constant", warmup=0)
    assert_is_the_unbroken_run(f"{s3}/run", expected, tmp_path, atol=2e-4)


@pytest.mark.slow
def test_a_bucket_that_does_not_exist_is_refused_before_any_work(s3, model, folder, monkeypatch):
    monkeypatch.setattr("jaxmodels.checkpoints.source.folder_weights", None)
    for call in (
        lambda: jm.save(model, f"{s3}x/a"),
        lambda: jm.export(folder, f"{s3}x/a"),
        lambda: jm.finetune(model, byte_tokenizer(), ROWS, output=f"{s3}x/a"),
    ):
        with pytest.raises(jm.JaxModelsError, match="bucket does not exist"):
            call()


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ("nosuch", "nosuch://bucket/a.* only paths, gs:// and s3:// are served"),
        ("gs", r'pip install "\.\[gcs\]"'),
        ("s3", r'pip install "\.\[s3\]"'),
    ],
)
def test_a_scheme_that_nothing_serves_is_refused_wherever_a_path_is_taken(
    model, folder, monkeypatch, capsys, kind, scheme, message
):
    for hidden, package in [("gs", "gcsfs"), ("s3", "s3fs")]:
        monkeypatch.setitem(sys.modules, package, None)
        monkeypatch.delitem(_registry, hidden, raising=False)
        with pytest.raises(ImportError):
            fsspec.get_filesystem_class(hidden)
    byte_tokenizer().save_pretrained(folder)
    monkeypatch.setattr("jaxmodels.checkpoints.source.folder_weights", None)
    monkeypatch.setattr(jm.TrainState, "create", None)
    path, tokenizer, adapted = kind(f"{scheme}://bucket/a"), byte_tokenizer(), jm.add_lora(model)
    for call in (
        lambda: jm.load(path),
        lambda: jm.load_tokenizer(path),
        lambda: jm.load_lora(model, path),
        lambda: jm.load_magma(path),
        lambda: jm.plan(path),
        lambda: jm.verify(model, path, [1, 2]),
        lambda: jm.save(model, path),
        lambda: jm.save_lora(adapted, path),
        lambda: jm.save_lora(adapted, "out", base_model=path),
        lambda: jm.export(path, "out"),
        lambda: jm.export(folder, path),
        lambda: jm.finetune(model, tokenizer, path),
        lambda: jm.finetune(model, tokenizer, ROWS, eval_rows=path),
        lambda: jm.finetune(model, tokenizer, ROWS, output=path),
        lambda: jm.finetune(adapted, tokenizer, ROWS, output="out", base_model=path),
        lambda: jm.Generator(model, adapters={"a": path}),
        lambda: open_image("The image", path),
    ):
        with pytest.raises(jm.JaxModelsError, match=message):
            call()
    for command in (["a", f"--output={path}.npy"], [f"--file={path}.txt", "--json"]):
        with pytest.raises(SystemExit, match="2"):
            main(["embed", str(folder), *command])
        assert f"{scheme}://bucket/a" in capsys.readouterr().err


def test_a_forbidden_request_points_to_the_credentials(gs, monkeypatch):
    def forbid(*args, **kwargs):
        raise PermissionError("Forbidden")

    monkeypatch.setattr(_registry["gs"], "info", forbid)
    with pytest.raises(jm.JaxModelsError, match=r"read: Forbidden\. Check your credentials"):
        OutputFolder(f"{gs}/run", None)


def test_a_local_name_with_a_colon_is_no_address():
    for name in ("./gs:/a", "C:/models", "run:1", "a/gs://b"):
        assert resolve(name) == Path(name)
