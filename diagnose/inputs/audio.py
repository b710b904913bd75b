"""Audio files, at any rate and with any number of channels, as one channel at a model's rate."""

import re
from pathlib import Path

import numpy as np

from layerlag.diagnose.base.libraries import imported
from layerlag.kernels.errors import LayerlagError

# WAV, AIFF, FLAC, Ogg and MP3.
_SIGNATURES = rb"(RIFF|RF64)....WAVE|FORM....AIF|fLaC|OggS|ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"
# Attention over more takes gigabytes, and speech models are fed in windows of this length.
MOST_SECONDS = 30


def is_audio(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(_SIGNATURES, file.read(12), re.DOTALL))


def read_audio(path: Path, rate: int) -> tuple[np.ndarray, bool]:
    """Its start in float32, and whether that is all of it."""
    soundfile, soxr = (imported(name, name, "hf") for name in ("soundfile", "soxr"))
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            frames = file.read(MOST_SECONDS * file.samplerate, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise LayerlagError(
            f"{path} can't be read as audio ({error.error_string.rstrip('.')}). "
            "Give a WAV, FLAC, Ogg or MP3 file."
        ) from None
    if not frames.size or not np.isfinite(frames).all():
        fault = "holds values that are not finite" if frames.size else "holds no sound"
        raise LayerlagError(f"{path} {fault}. Give another recording.")
    mono = frames.mean(axis=1)
    return mono if file.samplerate == rate else soxr.resample(mono, file.samplerate, rate), len(
        mono
    ) >= file.frames
