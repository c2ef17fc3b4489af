"""The reader of `torch.save`'s two formats, on sound files and on every kind of broken one."""

import io
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch

import jaxmodels as jm
from jaxmodels.checkpoints.torch_file import read_torch
from tests.common import assert_close, token_ids
from tests.marks import exhaustive, slow
from tests.processes import python
from tests.references import build_bert, run, tiny

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool]


def saved(contents, is_zip=True, **options):
    torch.save(contents, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip, **options)
    return file.getvalue()


def random_views(seed):
    """Slices and transposes, several to a storage."""
    rng, state = np.random.default_rng(seed), {}
    for dtype in DTYPES:
        whole = torch.tensor(rng.normal(0, 9, rng.integers(1, 6, rng.integers(0, 4)))).to(dtype)
        for view in range(2):
            cuts = tuple(slice(rng.integers(n), None, rng.integers(1, 3)) for n in whole.shape)
            state[f"{dtype}.{view}"] = whole[cuts].permute(rng.permutation(whole.ndim).tolist())
    return state


@both_formats
@pytest.mark.parametrize("seed", range(8))
def test_any_view_of_any_storage_reads_as_torch_has_it(tmp_path, is_zip, seed):
    state = random_views(seed)
    (tmp_path / "a.pt").write_bytes(saved(state, is_zip, pickle_protocol=[2, 4][seed % 2]))
    tensors = read_torch(tmp_path / "a.pt")
    assert list(tensors) == list(state)
    for name, tensor in tensors.items():
        assert f"torch.{tensor.dtype}" == str(state[name].dtype)
        np.testing.assert_array_equal(np.float64(tensor.read()), state[name].double().numpy())


@pytest.mark.parametrize("build", [tiny, build_bert])
def test_a_model_loads_from_the_format_before_torch_1_6(tmp_path, build):
    reference, ids = build(), token_ids(1, 5)
    reference.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    data = saved(reference.state_dict(), is_zip=False)
    on_a_gpu = data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")
    assert on_a_gpu != data
    (tmp_path / "pytorch_model.bin").write_bytes(on_a_gpu)
    expected = run(reference.base_model, ids).last_hidden_state
    assert_close(jm.load(tmp_path)(ids).last_hidden_state, expected)


@both_formats
def test_a_pickle_never_runs_code(tmp_path, is_zip):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "a.pt").write_bytes(saved({"module": {}, "config": MakesFolder()}, is_zip))
    with pytest.raises(jm.JaxModelsError, match="mkdir, and code in a checkpoint is never run"):
        read_torch(tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()


def zipped(data, **storages):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a/data.pkl", data)
        for key, contents in storages.items():
            archive.writestr(f"a/data/{key}", contents)
    return file.getvalue()


def claiming(count=4, offset=0, shape=(4,), strides=(1,)):
    """A file with four floats, and a tensor that says this of them."""

    def value(x):
        return pickle.dumps(x, 2)[2:-1]

    storage = b"(" + value("storage") + b"ctorch\nFloatStorage\n"
    storage += value("k") + value("cpu") + value(count) + b"tQ"
    view = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage
    view += value(offset) + value(shape) + value(strides) + b"tR"
    return zipped(b"}" + value("x") + view + b"s.", k=bytes(16))


def lies():
    yield from (claiming(count=n) for n in (-1, 3, 5, 2**40, 2**70, 4.0, None))
    yield from (claiming(offset=n) for n in (-1, 1, 2**62))
    yield from (claiming(shape=shape) for shape in [(5,), (-4,), (2**40,), (2, 2), "ab", None])
    yield from (claiming(strides=strides) for strides in [(2,), (-1,), (2**61,), ()])
    yield claiming(shape=(2**20, 2**20), strides=(0, 0))
    yield zipped(b"Nr\xff\xff\xff\x7f.")  # a memo of two billion places
    yield zipped(b"X\xff\xff\xff\x7fabc.")  # a text of two gigabytes
    yield zipped(b"\x8e" + struct.pack("<Q", 2**40))
    yield zipped(b"](" + b"}" * 2**23)
    yield zipped(b"})" + b"\x85" * 10**6 + b"Ns\x85.")  # a key nested a million deep
    yield zipped(b"c__builtin__\nset\n])" + b"q\0h\0\x86" * 90 + b"a\x85R.")  # 2**90 to hash
    legacy = saved({"x": torch.zeros(7)}, is_zip=False)
    for count in (-7, 6, 2**50):
        yield legacy.replace(struct.pack("<q", 7), struct.pack("<q", count))


def damaged(data, seed):
    rng, data = np.random.default_rng(seed), bytearray(data)
    start, length = rng.integers(len(data)), rng.choice([1, 1, 4, 8, 64])
    new = [rng.bytes(length), b"\xff" * length, bytes(length), b""][seed % 4]
    data[start : start + length] = new
    return data


UNDER_A_CAP = """
import pathlib, resource, signal, sys, zlib
import numpy as np
from jaxmodels import JaxModelsError
from jaxmodels.checkpoints.torch_file import read_torch

held = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**29, held + 2**29))
for path in sorted(pathlib.Path(sys.argv[1]).iterdir(), key=lambda path: int(path.name)):
    signal.setitimer(signal.ITIMER_VIRTUAL, 20)  # seconds of computing, after which it is killed
    try:
        print(zlib.crc32(b"".join(np.array(t.read()).tobytes() for t in read_torch(path).values())))
    except JaxModelsError as error:
        clear = str(error).startswith(path.name) and len(str(error)) < 2500
        print("refused" if clear else repr(error))
"""


def outcomes(files, folder):
    """For each file, "refused" or a checksum of its values, from a process short of memory."""
    if not os.path.exists("/proc/self/statm"):  # noqa: PTH110
        pytest.skip("the memory cap needs Linux")
    for number, data in enumerate(files):
        (folder / str(number)).write_bytes(data)
    found = python(UNDER_A_CAP, str(folder)).splitlines()
    assert len(found) == len(files)
    return found


@pytest.mark.slow
def test_sizes_that_lie_and_files_cut_anywhere_are_refused(tmp_path):
    cut = [
        data[:length]
        for data in (saved(random_views(0)), saved(random_views(0), is_zip=False))
        for length in [0, 1, *np.random.default_rng(0).integers(len(data), size=200), len(data) - 1]
    ]
    honest, *rest = outcomes([claiming(), *lies(), *cut], tmp_path)
    assert honest.isdigit()
    assert set(rest) == {"refused"}


@pytest.mark.parametrize("count", [slow(200), exhaustive(800)])
def test_damage_is_refused_or_harmless(tmp_path, count):
    files = []
    for is_zip in (True, False):
        data = saved(random_views(1), is_zip)
        files += [data, *(damaged(data, seed) for seed in range(count))]
    results = outcomes(files, tmp_path)
    sound_zip, *damaged_zips = results[: count + 1]
    sound_legacy = results[count + 1]
    assert sound_zip.isdigit()
    assert sound_legacy.isdigit()
    assert all(result == "refused" or result.isdigit() for result in results)
    # Only the zip format has checksums, which catch a changed value.
    assert set(damaged_zips) == {"refused", sound_zip}
