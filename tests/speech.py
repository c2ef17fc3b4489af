"""Speech for tests, made by espeak-ng."""

import io
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
import soundfile
import soxr

WHISPER = "openai/whisper-tiny"
RATE = 16000
SHORT = "Good morning. The weather is very nice today, so we will go to the park."
STORY = (
    "The ferry leaves the north pier at seven in the morning. It calls at two small islands, and "
    "reaches the lighthouse by noon. Passengers with bicycles go on board first. In winter the "
    "crossing can be rough, so the captain may land at the old fish market instead. Tickets are "
    "sold on the boat, and children travel for free. There is a small kitchen on the lower deck, "
    "where you can buy coffee, tea and fresh bread. Many people come only to watch the birds. "
    "Last year a family from Canada counted more than forty different kinds in a single "
    "afternoon. The boat returns at five, and if you miss it, you will have to stay the night. "
    "The keeper has two spare rooms, and he is always happy to have some company."
)


def require_espeak():
    if shutil.which("espeak-ng") is None:
        pytest.skip("This needs the program espeak-ng.")


@cache
def spoken(text, voice="en-us"):
    """Samples at RATE."""
    require_espeak()
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    data = subprocess.run(command, capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    return soxr.resample(samples, rate, RATE)


def sound(samples):
    return {"array": samples, "sampling_rate": RATE}


def encoded(samples, format="WAV", subtype=None, rate=RATE, channels=1, given_rate=RATE, **options):
    """The bytes of a file."""
    file, resampled = io.BytesIO(), soxr.resample(samples, given_rate, rate)
    frames = np.tile(resampled[:, None], channels)
    with soundfile.SoundFile(
        file, "w", rate, channels, subtype, format=format, **options
    ) as writer:
        for start in range(0, len(frames), 1 << 16):  # more overflows the stack of its Ogg encoder
            writer.write(frames[start : start + (1 << 16)])
    return file.getvalue()
