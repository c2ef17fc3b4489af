"""A checkpoint's and an adapter's settings hold on every road, or are refused."""

import json

import peft
import pytest
import torch

import jaxmodels as jm
from jaxmodels.cli import main
from tests.common import byte_tokenizer, edit_json
from tests.references import build, greedy, tiny

TALKER = {"vocab_size": 259, "eos_token_id": 2}
PROMPT = [5, 6, 7]
CHAT = [{"role": "user", "content": "Hi"}]


def ending_at(token):
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(token)
    return tokenizer


def saved_adapter(folder, base):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(build(**TALKER), config).eval()
    adapted.save_pretrained(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return adapted.base_model.model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny(**TALKER).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_the_tokenizers_eos_ends_a_text_though_no_config_names_it(base):
    answer = greedy(tiny(**TALKER), PROMPT, 8)
    generator = jm.Generator(jm.load(base), ending_at(answer[3]))
    (result,) = generator.generate([PROMPT], max_new_tokens=8)
    assert result.token_ids == greedy(tiny(**TALKER), PROMPT, 8, eos_token_id=answer[3])
    assert result.finish_reason == "eos"
    assert generator.generate([PROMPT], max_new_tokens=8, eos_token_id=2)[0].token_ids == answer


@pytest.mark.slow
def test_a_reply_ends_where_the_template_ends_a_turn_though_nothing_else_names_that_token(base):
    tokenizer = byte_tokenizer()
    prompt = tokenizer.encode("Hi", add_special_tokens=False)
    answer = greedy(tiny(**TALKER), prompt, 8)
    end = tokenizer.convert_ids_to_tokens(answer[3])
    tokenizer.add_special_tokens({"extra_special_tokens": [end]})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}END{% endif %}"
        "{% endfor %}"
    ).replace("END", end)
    generator = jm.Generator(jm.load(base), tokenizer)
    reply = generator.chat(CHAT, max_new_tokens=8)
    assert (reply.token_ids, reply.finish_reason) == (answer[: answer.index(answer[3]) + 1], "eos")
    assert generator.chat(CHAT, max_new_tokens=8, eos_token_id=[]).token_ids == answer
    assert generator.generate([prompt], max_new_tokens=8)[0].token_ids == answer


@pytest.mark.slow
def test_min_new_tokens_also_holds_back_a_special_token_that_is_a_stop_string(base):
    first, tokenizer = greedy(tiny(**TALKER), PROMPT, 1)[0], byte_tokenizer()
    stop = tokenizer.convert_ids_to_tokens(first)
    tokenizer.add_special_tokens({"extra_special_tokens": [stop]})
    generator = jm.Generator(jm.load(base), tokenizer)
    (result,) = generator.generate([PROMPT], max_new_tokens=6, min_new_tokens=4, stop_strings=stop)
    expected = greedy(tiny(**TALKER), PROMPT, 6, min_new_tokens=4, eos_token_id=[2, first])
    assert result.token_ids == expected


@pytest.mark.slow
def test_an_adapters_generation_config_holds_for_it_alone_on_every_road(base, tmp_path):
    reference = saved_adapter(tmp_path, base)
    settings = {"repetition_penalty": 1.5}
    settings["eos_token_id"] = [2, greedy(reference, PROMPT, 4, **settings)[-1]]
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    expected = greedy(reference, PROMPT, 9, **settings)
    assert len(expected) <= 4

    def tokens(generator, **options):
        return generator.generate([PROMPT], max_new_tokens=9, **options)[0].token_ids

    shared = jm.Generator(jm.load(base), adapters={"tuned": tmp_path})
    assert tokens(shared, adapter="tuned") == expected
    assert tokens(shared) == greedy(tiny(**TALKER), PROMPT, 9)
    assert tokens(jm.Generator(jm.load(tmp_path))) == expected
    assert tokens(jm.Generator(jm.load_lora(jm.load(base), tmp_path))) == expected


@pytest.mark.slow
def test_an_adapter_chats_with_the_template_and_the_eos_that_were_saved_with_it(base, tmp_path):
    reference = saved_adapter(tmp_path, base)
    prompt = byte_tokenizer().encode("Q: Hi A:", add_special_tokens=False)
    end = greedy(reference, prompt, 3)[-1]
    tokenizer = ending_at(end)
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    tokenizer.save_pretrained(tmp_path)
    generator = jm.Generator(jm.load(base), byte_tokenizer(), adapters={"tuned": tmp_path})
    result = generator.chat(CHAT, max_new_tokens=9, adapter="tuned")
    assert result.token_ids == greedy(reference, prompt, 9, eos_token_id=end)
    plain = generator.chat(CHAT, max_new_tokens=1)
    assert plain.prompt_tokens == len(byte_tokenizer().encode("user: Hi</s>assistant: "))


@pytest.mark.parametrize(
    "settings",
    [{"bad_words_ids": [[5]]}, {"penalty_alpha": 0.6}, {"num_beams": 2, "num_beam_groups": 2}],
    ids=str,
)
def test_a_setting_that_cannot_be_followed_is_refused(base, settings):
    model = jm.load(base)
    model.generation_config = settings
    with pytest.raises(jm.JaxModelsError, match=f"sets {min(settings)}=.*isn't supported"):
        jm.Engine(model, cache_tokens=64).add(PROMPT)


@pytest.mark.slow
def test_the_flag_that_the_refusal_names_lets_the_command_generate(tmp_path, capsys):
    tiny(**TALKER).save_pretrained(tmp_path)
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", penalty_alpha=0.6, max_new_tokens=5)
    command = ["generate", str(tmp_path), "Hi", "--raw", "--json", "--dtype", "float32"]
    with pytest.raises(SystemExit):
        main(command)
    assert """--generation-config '{"penalty_alpha": null}'""" in capsys.readouterr().err
    main([*command, "--generation-config", '{"penalty_alpha": null}'])
    expected = greedy(tiny(**TALKER), tokenizer.encode("Hi"), 5)
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected


def test_a_refusal_of_an_adapters_setting_names_the_file_that_has_it(base, tmp_path):
    saved_adapter(tmp_path, base)
    (tmp_path / "generation_config.json").write_text('{"penalty_alpha": 0.6}')
    generator = jm.Generator(jm.load(base), adapters={"tuned": tmp_path})
    with pytest.raises(
        jm.JaxModelsError, match=r"'tuned' sets penalty_alpha=0.6.*adapter's folder"
    ):
        generator.generate([PROMPT], adapter="tuned")
