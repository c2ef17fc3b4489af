"""Reading sound, its spectrogram, the rules for timestamps, and subtitles."""

import io
import os
from threading import Thread
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import soundfile
import torch
import transformers

import jaxmodels as jm
from jaxmodels.audio import Audio
from jaxmodels.engine.sampling import prefer_timestamps
from jaxmodels.engine.token_rules import Timestamps
from jaxmodels.modeling.spectrogram import Spectrogram
from tests.common import assert_close
from tests.speech import RATE, encoded, sound

NOISE = np.random.default_rng(0).normal(0, 0.1, 100 * RATE).astype(np.float32)


def read(source):
    return np.concatenate(list(Audio("It", source).blocks(RATE)))


@pytest.mark.parametrize(
    ("mels", "samples"), [(80, 1000), (128, 480_000), (80, 480_159), (80, 1_234_567)]
)
@pytest.mark.parametrize("block", [7001, 10**7])
def test_the_spectrogram_is_transformers_however_the_sound_is_cut(mels, samples, block):
    wave = NOISE[:samples] * np.linspace(0, 1, samples, dtype=np.float32) ** 8
    whole = {"truncation": False, "padding": "longest"} if samples > 480_000 else {}
    extract = transformers.WhisperFeatureExtractor(feature_size=mels)
    (expected,) = extract(wave, sampling_rate=RATE, **whole).input_features
    spectrogram = Spectrogram(mels, window=3000)
    levels = np.concatenate(list(spectrogram.levels(np.split(wave, range(block, samples, block)))))
    assert len(levels) == expected.shape[1]
    for start in range(0, len(levels), 3000):
        part = levels[start : start + 3000]
        assert_close(
            spectrogram.features(part, levels.max())[:, : len(part)],
            expected[:, start : start + 3000],
        )


@pytest.mark.parametrize(
    "options",
    [
        {"subtype": "PCM_24", "rate": 48000, "channels": 6},
        {"subtype": "ULAW", "rate": 8000},
        {"format": "FLAC", "rate": 22050, "channels": 2},
        {"format": "MP3", "rate": 44100, "channels": 2},
        {"format": "OGG", "rate": 11025},
        {"format": "OGG", "subtype": "OPUS", "rate": 48000},
    ],
)
def test_each_format_gives_the_sound_back(options):
    seconds = np.arange(32 * RATE) / RATE
    rising = (0.5 * np.sin(2 * np.pi * (200 + 20 * seconds) * seconds)).astype(np.float32)
    samples = read(encoded(rising, **options))
    assert len(samples) == len(rising)
    assert_close(samples[2000:-2000], rising[2000:-2000], atol=0.05)


def test_files_that_misstate_their_length_are_read_whole(tmp_path):
    ten = np.r_[NOISE[:RATE], 0 * NOISE[: 9 * RATE]]
    mp3 = encoded(ten, "MP3", rate=44100, bitrate_mode="VARIABLE", compression_level=0.5)
    wav, flac, ogg = encoded(ten), encoded(ten, "FLAC"), encoded(ten, "OGG")
    tag = b"ID3\x03\0\0\0\0\x10\0" + bytes(2048)
    for data, seconds in [
        (mp3[mp3.index(mp3[:2], 100) :], 10),  # without the frame that counts the others
        (tag + mp3 + tag + mp3, 20),
        (ogg + encoded(ten, "OGG"), 20),
        (wav[:40] + bytes(4) + wav[44:], 10),  # as a recorder that was cut off leaves it
        (flac[:22] + bytes(4) + flac[26:], 10),  # as written to a pipe
    ]:
        assert abs(len(read(data)) / RATE - seconds) < 0.15

    os.mkfifo(pipe := tmp_path / "pipe")
    Thread(target=pipe.write_bytes, args=[wav]).start()
    assert len(read(pipe)) == len(read(io.BytesIO(wav))) == len(ten)


def test_channels_are_averaged_and_resampled_across_blocks(tmp_path):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 440 * np.arange(20 * rate) / rate)

    # The name doesn't tell the format, and needn't be ASCII.
    path = tmp_path / "été.raw"
    soundfile.write(
        path, np.stack([2 * tone(44100), 0 * tone(44100)], 1), 44100, "FLOAT", format="WAV"
    )
    assert_close(read(path)[200:-200], tone(RATE)[200:-200])
    assert_close(read({"bytes": path.read_bytes(), "path": None}), read(path))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "isn't sound in WAV"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\na.mp3\n", "isn't sound in WAV"),
        (encoded(NOISE, "FLAC")[:2000] + NOISE.tobytes(), "damaged"),
        ("no such file.wav", "No such file"),
        (".", "Is a directory"),
        (NOISE, "sampling_rate"),
        ({"array": NOISE}, "needs a sampling_rate"),
        (sound(np.zeros(9, np.int16)), "floats from -1 to 1"),
        (sound(np.zeros((2, 9000))), r"\(samples, channels\)"),
        (sound(np.array([0, np.nan])), "finite"),
        ({"array": np.broadcast_to(0.0, 10**8), "sampling_rate": 1000}, "limit is 86,400"),
    ],
    ids=range(11),
)
def test_what_isnt_usable_sound_is_refused(source, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        read(source)


def test_the_rules_for_timestamps_are_transformers():
    settings = SimpleNamespace(
        no_timestamps_token_id=19, eos_token_id=15, max_initial_timestamp_index=3
    )
    theirs = transformers.WhisperTimeStampLogitsProcessor(settings, begin_index=0)
    rules, rng = Timestamps(first=20, first_special=15, latest_start=3), np.random.default_rng(0)
    for _ in range(30):
        answer = []
        while len(answer) < 12 and max(answer, default=0) < 39:
            scores = (rng.normal(size=40) + 2 * (np.arange(40) < 20)).astype(np.float32)
            is_allowed = np.ones(40, bool)
            rules.restrict(is_allowed, answer)
            ours = prefer_timestamps(jnp.where(is_allowed, scores, -np.inf)[None], np.array([20]))
            expected = theirs(torch.tensor([answer], dtype=int), torch.tensor(scores[None]))
            assert np.array_equal(ours, expected)
            answer.append(int(expected.argmax()))


def test_subtitles_keep_a_text_as_text():
    window = {"temperature": 0, "avg_logprob": 0, "compression_ratio": 1, "no_speech_prob": 0}
    segment = jm.Segment(
        start=59.9996, end=3723.5, text="a <b> &\n\nc --> d", token_ids=[], **window
    )
    result = jm.Transcription(text="", language="en", duration=4000, segments=[segment])
    assert result.to_srt() == "1\n00:01:00,000 --> 01:02:03,500\na <b> & c -> d\n\n"
    assert (
        result.to_vtt()
        == "WEBVTT\n\n00:01:00.000 --> 01:02:03.500\na &lt;b&gt; &amp; c --&gt; d\n\n"
    )
    with pytest.raises(jm.JaxModelsError, match="timestamps=True"):
        jm.Transcription(text="", language=None, duration=0, segments=None).to_srt()
