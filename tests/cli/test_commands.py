import io
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from jaxmodels.cli import main
from jaxmodels.kernels import cpu
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.locations.home import cache_folder
from jaxmodels.sharding.layout import DeviceType
from tests.common import byte_tokenizer, edit_json
from tests.references import greedy, tiny, word_tokenizer

TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny(vocab_size=259).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def command(model, capsys, monkeypatch):

    def run(name, *args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        capsys.readouterr()
        main([name, model, "--dtype=float32", "--max-new-tokens=6", *args])
        return capsys.readouterr().out

    return run


def expected(text):
    return greedy(tiny(vocab_size=259), TOKENIZER.encode(text), 6)


def token_ids(output):
    return [json.loads(line)["token_ids"] for line in output.splitlines()]


@pytest.mark.slow
def test_the_chat_template_is_applied_unless_raw(command):
    answer = TOKENIZER.decode(expected("user: Hi</s>assistant: "), skip_special_tokens=True)
    assert command("generate", "Hi") == answer + "\n"
    assert token_ids(command("generate", "Hi", "--raw", "--json")) == [expected("Hi")]
    output = command("generate", "Hi", "Bye", "--system=Rhyme", "--json", "--dp=2", "--tp=2")
    prompts = [f"system: Rhyme</s>user: {text}</s>assistant: " for text in ("Hi", "Bye")]
    assert token_ids(output) == list(map(expected, prompts))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jinja", "a.json"])
def test_a_thought_goes_to_standard_error_under_a_template_from_a_file(
    model, name, tmp_path, capsys
):
    template = "{{ messages[0].content }}<think>"
    text = json.dumps({"chat_template": template}) if "json" in name else template + "\r\n"
    (tmp_path / name).write_text(text, encoding="utf-8-sig")
    flags = ["--dtype=float32", "--max-new-tokens=6", f"--chat-template={tmp_path / name}"]
    main(["generate", model, "Hi", *flags])
    prompt = TOKENIZER.encode("Hi<think>", add_special_tokens=False)  # the template writes no BOS
    ids = greedy(tiny(vocab_size=259), prompt, 6)
    thought = TOKENIZER.decode(ids, skip_special_tokens=True).strip()
    out, err = capsys.readouterr()
    assert (out, thought in err) == ("\n", True)


@pytest.mark.slow
def test_a_draft_model_changes_no_token_and_a_schema_is_followed(command, model):
    output = command("generate", "Hi", "--raw", "--json", f"--assistant-model={model}")
    assert token_ids(output) == [expected("Hi")]
    assert json.loads(command("generate", "Hi", '--json-schema={"enum": ["no"]}')) == "no"


def test_a_draft_model_with_another_tokenizer_is_refused(command, tmp_path, capsys):
    tiny(vocab_size=259).save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(SystemExit):
        command("generate", "Hi", f"--assistant-model={tmp_path}")
    assert "has another tokenizer" in capsys.readouterr().err


def test_prompts_can_come_from_a_file(command, tmp_path):
    (tmp_path / "a.csv").write_text("id;Prompt\n1;Hi\n2;Bye now\n3;Yes\n")
    output = command(
        "generate", f"--file={tmp_path / 'a.csv'}", "--raw", "--json", "--batch-size=2"
    )
    assert token_ids(output) == list(map(expected, ["Hi", "Bye now", "Yes"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_can_come_from_standard_input(command, encoding):
    output = command("generate", "-", "--raw", "--json", stdin="é\r\nb\r\n".encode(encoding))
    assert token_ids(output) == [expected("é\nb")]


def test_chat_keeps_the_conversation_until_it_is_reset(command):
    output = command("chat", "--json", stdin=b"Hi\n\nMore\n/reset\nHi\n/quit\nunread\n")
    first, second, third = map(json.loads, output.splitlines())
    opening = "user: Hi</s>assistant: "
    assert first["token_ids"] == third["token_ids"] == expected(opening)
    assert second["token_ids"] == expected(f"{opening}{first['text']}</s>user: More</s>assistant: ")
    assert second["cached_tokens"] >= first["prompt_tokens"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["Hi", "--top-p=2"], "top_p must be between 0 and 1"),
        (["Hi", "--tp=0"], "--tp must be"),
        (["Hi", "--logprobs"], "only with --json"),
        (["Hi", "--raw", "--system=x"], "--system needs a chat template"),
        (["Hi", "--max-new-tokens=600"], "context of 512"),
        (["Hi", "--temp=1"], "unrecognized arguments"),
        (["caf\udce9"], "Convert it to UTF-8"),
        ([" "], "is empty"),
        (["Hi", "--reasoning-effort=great"], "choose from none"),
        (["Hi", "--chat-template=missing.jinja"], "missing.jinja"),
        (["Hi", f"--chat-template={os.path.dirname(os.__file__)}/this.py"], "can't write a chat"),  # noqa: PTH120
    ],
)
def test_a_mistake_exits_2_before_any_weight_is_loaded(command, capsys, monkeypatch, args, message):
    monkeypatch.setattr("jaxmodels.checkpoints.source.folder_weights", None)
    with pytest.raises(SystemExit) as caught:
        command("generate", *args)
    assert caught.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_says_what_it_chose_and_a_second_run_compiles_nothing(model, tmp_path):
    (tmp_path / "jaxmodels").mkdir()
    for kernels in cache_folder().glob("*.so"):  # which would take longer to build than all else
        shutil.copy(kernels, tmp_path / "jaxmodels")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    environment |= {"JAX_LOG_COMPILES": "1"}
    args = [
        sys.executable,
        "-m",
        "jaxmodels",
        "generate",
        model,
        "Hi",
        "--raw",
        "--tp=2",
        "--max-new-tokens=1",
    ]
    first, second = (
        subprocess.run(args, env=environment, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert "emulating 2 devices" in first.stderr
    assert "Choose another with --dtype" in first.stderr
    assert first.stdout == second.stdout
    assert "cache hit" not in first.stderr
    assert "cache hit for 'jit_forward'" in second.stderr
    assert second.stderr.count("cache hit") == second.stderr.count("Finished XLA compilation")


@pytest.mark.parametrize(
    ("device", "instructions", "parameters", "dtype"),
    [
        ({"platform": "cpu"}, False, 1e8, "float32"),
        ({"platform": "cpu"}, True, 1e8, "bfloat16"),
        ({"platform": "cpu"}, False, 1e13, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "7.5"}, False, 1e8, "float32"),
        ({"platform": "gpu", "compute_capability": "7.5"}, False, 3e9, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "10.0"}, False, 1e8, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "gfx942"}, False, 1e8, "bfloat16"),
        ({"platform": "tpu"}, False, 1e8, "bfloat16"),
    ],
)
def test_the_dtype_suits_the_hardware(monkeypatch, device, instructions, parameters, dtype):
    monkeypatch.setattr(cpu, "_has_bfloat16", lambda: instructions)
    platform = platform_of(SimpleNamespace(device_type=DeviceType(**device)))
    assert platform.fastest_dtype(parameters)[0] == dtype


def test_a_layer_that_the_config_lacks_is_left_out_only_on_request(tmp_path, capsys):
    tiny(vocab_size=259).save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=1)
    command = ["score", str(tmp_path), "Hi", "--dtype=float32", "--json"]
    with pytest.raises(SystemExit):
        main(command)
    assert "layers.1" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="layers.1"):
        main([*command, "--no-check-config"])
    assert json.loads(capsys.readouterr().out)["perplexity"] > 1
