"""whisper-tiny on synthetic speech, beside transformers on the same samples."""

import json
import re
import sys
import tracemalloc
from functools import partial

import numpy as np
import optax
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels import progress
from jaxmodels.cli import main
from tests.common import assert_close, mesh
from tests.references import run
from tests.speech import RATE, SHORT, STORY, WHISPER, encoded, sound, spoken

pytestmark = pytest.mark.hub

SPANISH = "Buenos días. Hoy hace muy buen tiempo y vamos al parque con los niños."
HELLO = "Hello there, my friend."


@pytest.fixture(scope="module")
def model():
    return jm.load(WHISPER, progress=False)


@pytest.fixture(scope="module")
def tokenizer():
    return jm.load_tokenizer(WHISPER)


@pytest.fixture(scope="module")
def transcribe(model, tokenizer):
    return partial(jm.transcribe, model, tokenizer, batch_size=1, progress=False)


@pytest.fixture(scope="module")
def reference():
    return transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)


@pytest.fixture(scope="module")
def processor():
    return transformers.WhisperProcessor.from_pretrained(WHISPER)


@pytest.fixture(scope="module")
def theirs(reference, processor):
    def transcribe(samples, **options):
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        is_long = len(samples) > 30 * RATE
        inputs = processor(
            samples, sampling_rate=RATE, return_tensors="pt", **whole if is_long else {}
        )
        output = reference.generate(**inputs, return_segments=True, **options)
        text = processor.decode(output["sequences"][0], skip_special_tokens=True).strip()
        return text, [(float(each["start"]), float(each["end"])) for each in output["segments"][0]]

    return transcribe


def test_logits_on_a_mesh(reference, processor, record_property):
    features = processor(spoken(SHORT), sampling_rate=RATE).input_features
    target = np.array([processor.tokenizer(SHORT).input_ids])
    model = jm.load(WHISPER, mesh=mesh(tp=4), progress=False)
    assert_close(model.preprocess_audio([sound(spoken(SHORT))]), features)
    expected = run(reference, features, decoder_input_ids=target).logits.numpy()
    logits = model(features, decoder_input_ids=target).logits
    record_property("max_error", float(abs(logits - expected).max()))
    assert_close(logits, expected, atol=1e-3)


def test_short_and_long_sounds_in_one_batch(transcribe, theirs):
    samples = [spoken(STORY), spoken(SHORT), spoken(SPANISH, "es")]
    results = transcribe(list(map(sound, samples)), timestamps=True, batch_size=2)
    assert [result.language for result in results] == ["en", "en", "es"]
    assert results[0].duration == len(samples[0]) / RATE > 45
    for own, result in zip(samples, results, strict=True):
        text, times = theirs(own, return_timestamps=True)
        assert result.text == text == " ".join(segment.text for segment in result.segments)
        expected = np.minimum(times, result.duration)
        assert_close([(segment.start, segment.end) for segment in result.segments], expected)


def test_options_mean_what_transformers_do(transcribe, theirs, processor):
    english, spanish = spoken(SHORT), spoken(SPANISH, "es")
    (plain,) = transcribe(sound(english))
    assert (plain.text, plain.segments) == (theirs(english)[0], None)
    (translated,) = transcribe(sound(spanish), task="translate", language="Spanish", temperature=0)
    assert translated.text == theirs(spanish, task="translate", language="es")[0]
    prompt_ids = processor.get_prompt_ids("The weather is nice.", return_tensors="pt")
    (prompted,) = transcribe(sound(english), prompt="The weather is nice.")
    assert prompted.text == theirs(english, prompt_ids=prompt_ids)[0] != plain.text


@pytest.mark.exhaustive
def test_beams(transcribe, theirs):
    (result,) = transcribe(sound(spoken(SHORT)), num_beams=3, timestamps=True, temperature=0)
    assert result.text == theirs(spoken(SHORT), num_beams=3, return_timestamps=True)[0]


@pytest.mark.exhaustive
def test_a_window_that_loops_is_tried_again(transcribe):
    """Greedy decoding repeats three words for this one until its context is full."""
    german = spoken(
        "Guten Morgen. Das Wetter ist heute sehr schön, und wir gehen in den Park.", "de"
    )
    (result,) = transcribe(sound(german), task="translate")
    assert 0 < len(result.text.split()) < 60


def test_silence_and_noise_give_no_words(transcribe):
    noise = np.random.default_rng(0).normal(size=35 * RATE).astype(np.float32)
    hum = 0.05 * np.sin(np.arange(10 * RATE) * 100 * np.pi / RATE) + 0.001 * noise[: 10 * RATE]
    click = np.where(np.arange(5 * RATE) == RATE, 0.9, 0.0)
    quiet = [np.zeros(0), np.zeros(70 * RATE), 0.003 * noise, 0.2 * noise[:RATE], hum, click]
    results = transcribe(list(map(sound, quiet)), timestamps=True)
    assert [(each.text, each.language, each.segments) for each in results] == [("", None, [])] * 6

    # Speech is still found where it is faint, in noise, or long after the start.
    hello = spoken(HELLO)
    heard = [0.003 * hello, hello + 0.03 * noise[: len(hello)], np.r_[quiet[1][: 60 * RATE], hello]]
    results = transcribe(list(map(sound, heard)), timestamps=True)
    assert all("my friend" in result.text for result in results)
    assert results[2].segments[0].start == 60


def test_memory_doesnt_grow_with_the_length(transcribe, tmp_path):
    def peak(minutes):
        (tmp_path / "long.flac").write_bytes(encoded(np.zeros(minutes * 60 * RATE, "f"), "FLAC"))
        tracemalloc.start()
        try:
            assert transcribe(tmp_path / "long.flac")[0].duration == 60 * minutes
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20) < 1.2 * peak(2)


def test_transformers_opens_what_we_save(model, tokenizer, reference, processor, tmp_path):
    jm.save(model, tmp_path / "ours", tokenizer=tokenizer)
    again = transformers.WhisperProcessor.from_pretrained(tmp_path / "ours")
    assert again.tokenizer(SHORT).input_ids == processor.tokenizer(SHORT).input_ids
    assert again.tokenizer.normalize("The colour.") == processor.tokenizer.normalize("The colour.")
    settings = transformers.GenerationConfig.from_pretrained(tmp_path / "ours")
    assert settings.lang_to_id == reference.generation_config.lang_to_id


def test_the_command(theirs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    hub_bars = sys.modules[progress.tqdm.__module__]
    monkeypatch.setattr(hub_bars, "HF_HUB_DISABLE_PROGRESS_BARS", False)
    (tmp_path / "hello.wav").write_bytes(encoded(spoken(HELLO), subtype="FLOAT"))
    command = ["transcribe", WHISPER, str(tmp_path / "hello.wav"), "--dtype=float32"]
    main([*command, "--json"])
    output = capsys.readouterr()
    assert json.loads(output.out)["text"] == theirs(spoken(HELLO))[0]
    assert re.search(r"Transcribing: 100% 2/2", output.err)
    main([*command, "-o", str(tmp_path / "out.srt")])
    cue = r"1\n00:00:00,000 --> 00:00:0\d,\d\d\d\n.* my friend\.\n\n"
    assert re.fullmatch(cue, (tmp_path / "out.srt").read_text())

    (tmp_path / "notes.wav").write_text("These are notes.")
    for more, message in [
        ([str(tmp_path / "notes.wav")], "notes.wav isn't sound in WAV"),
        (["--language", "elvish"], "elvish"),
        ([command[2], "--format", "vtt"], "--output FOLDER"),
        ([command[2], "-o", str(tmp_path)], "2 sounds would be written"),
    ]:
        with pytest.raises(SystemExit):
            main([*command, *more])
        assert message in capsys.readouterr().err


def test_rows_of_speech_have_transformers_loss(model, tokenizer, reference, processor, tmp_path):
    rows = [
        {"audio": "a.flac", "text": HELLO},
        {"audio": "b.flac", "text": SHORT, "language": "en"},
    ]
    total = count = 0
    for row in rows:
        (tmp_path / row["audio"]).write_bytes(encoded(spoken(row["text"]), "FLAC", "PCM_24"))
        task = {"language": "en", "task": "transcribe"} if "language" in row else {}
        labels = transformers.AutoTokenizer.from_pretrained(WHISPER, **task)(row["text"]).input_ids[
            1:
        ]
        features = processor(spoken(row["text"]), sampling_rate=RATE).input_features
        total += len(labels) * run(reference, features, labels=torch.tensor([labels])).loss.item()
        count += len(labels)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    metrics = jm.evaluate(model, tokenizer, tmp_path / "rows.jsonl", batch_size=2, progress=False)
    assert_close(metrics["loss"], total / count, atol=1e-3)

    def own_loss(model, batch, key):
        logits = model(batch["input_features"], decoder_input_ids=batch["decoder_input_ids"]).logits
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"].clip(0))
        return losses * batch["weight"][:, None], batch["labels"] >= 0

    weighted = [row | {"audio": tmp_path / row["audio"], "weight": 2.0} for row in rows]
    metrics = jm.evaluate(model, tokenizer, weighted, loss=own_loss, progress=False)
    assert_close(metrics["loss"], 2 * total / count, atol=2e-3)

    with pytest.raises(jm.JaxModelsError, match=r"Row 1.*limit is 30"):
        jm.evaluate(model, tokenizer, [{"audio": sound(spoken(STORY)), "text": STORY}])
