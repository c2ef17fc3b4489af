"""The audio routes on whisper-tiny, and completions from a small BART, through OpenAI's client."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.common import byte_tokenizer
from tests.encoder_decoders import build, generated
from tests.serving.servers import OLD_ROUTE, serving
from tests.speech import RATE, SHORT, WHISPER, encoded, spoken


@pytest.mark.hub
def test_the_audio_routes():
    file = "talk.mp3", encoded(spoken(SHORT), "MP3", rate=44100, channels=2)
    with serving(WHISPER, "--batch-size=2", few_shapes=True) as server:

        def create(file=file, route="transcriptions", **options):
            return getattr(server.client.audio, route).create(model="tiny", file=file, **options)

        with ThreadPoolExecutor(3) as pool:
            formats = "json", "text", "srt", "vtt", "verbose_json"
            plain, text, srt, vtt, verbose = pool.map(lambda f: create(response_format=f), formats)
        assert plain.text.endswith("we will go to the park.")
        assert text == f"{plain.text}\n"
        assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nGood morning", srt)
        assert vtt.startswith("WEBVTT\n\n00:00:00.000 --> ")
        assert verbose.language == "en"
        assert abs(verbose.duration - len(spoken(SHORT)) / RATE) < 0.1
        assert " ".join(segment.text for segment in verbose.segments) == verbose.text
        spanish = "a.wav", encoded(spoken("Vamos al parque con los niños.", "es"))
        assert "parque" in create(spanish, language="es").text
        assert "parque" not in create(spanish, "translations", extra_body={"language": "es"}).text
        assert create(("a.wav", encoded(np.zeros(RATE, "f")))).text == ""

        hours = encoded(np.zeros(5 * 3600 * 1000, "f"), "FLAC", rate=1000, given_rate=1000)
        for options, message in [
            ({"file": ("a.wav", b"not a sound")}, "file: It isn't sound in WAV"),
            ({"file": ("a.flac", hours)}, "limit is 14,400"),
            ({"language": "elvish"}, "elvish"),
            ({"timestamp_granularities": ["word"]}, "doesn't support it"),
            ({"response_format": "xml"}, "response_format"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                create(**options)
        assert "multipart/form-data" in server.send("/v1/audio/transcriptions", {})[1]["message"]
        assert "takes sound" in server.send("/v1/completions", {"prompt": "a"})[1]["message"]
        server.wait_until_idle()


@pytest.mark.slow
@OLD_ROUTE
def test_completions_follow_the_checkpoints_beams(tmp_path):
    reference, tokenizer = build("bart", vocab_size=300), byte_tokenizer()
    reference.generation_config.update(num_beams=3, no_repeat_ngram_size=2)
    reference.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ids, endings = tokenizer("A text.").input_ids, [2, tokenizer.eos_token_id]
    with serving(tmp_path, "--batch-size=2", few_shapes=True) as server:
        for beams in (None, 1):
            reply = server.client.completions.create(
                model="tiny", prompt="A text.", max_tokens=9, extra_body={"num_beams": beams}
            )
            options = {"max_new_tokens": 9, "num_beams": beams or 3, "eos_token_id": endings}
            ((*answer, _),), _ = generated(reference, ids, **options)
            assert reply.choices[0].text == tokenizer.decode(answer, skip_special_tokens=True)
            assert reply.usage.prompt_tokens == len(ids)
        for path, body, message in [
            ("/v1/completions", {"prompt": "a", "echo": True}, "doesn't follow its prompt"),
            ("/v1/completions", {"prompt": "a", "stop": "b"}, "num_beams=1"),
            ("/v1/completions", {"prompt": "a", "n": 2}, "would give the same"),
            ("/v1/embeddings", {"input": "a"}, "encoder-decoder"),
        ]:
            status, error = server.send(path, body)
            assert (status, message in error["message"]) == (400, True), error
