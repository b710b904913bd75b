"""Reads text, image and audio files, and turns them into samples (one array for each model input).

The work is done by the tokenizer or preprocessor that comes in a Hugging Face or timm model folder.
"""

import logging
import mimetypes
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from layerlag.diagnose.base.libraries import import_optional
from layerlag.diagnose.base.wording import counted, listed
from layerlag.diagnose.formats.hub import ModelFolder, files_under, needs_code
from layerlag.diagnose.formats.identify import files_in, is_folder
from layerlag.diagnose.formats.names import natural_key
from layerlag.diagnose.formats.reader import has_byte_order_mark, read_head, read_text
from layerlag.diagnose.formats.registry import is_named_like_a_model
from layerlag.diagnose.inputs.samples import Sample, Samples
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.arrays import as_array

Kind = Literal["text", "image", "audio"]

_BATCH, _MOST_LINES = 32, 256  # the texts in one batch, and the most lines that are used from one file
_DEFAULT_TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."
_SIDE, _SECONDS = 384, 3  # the size of the default image, and the length of the default audio
# The first bytes of WAV, AIFF, FLAC, Ogg and MP3 files.
_AUDIO_SIGNATURES = rb"(RIFF|RF64)....WAVE|FORM....AIF|fLaC|OggS|ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"
# A recording is cut to this length, the window of models such as Whisper. Attention over a longer one needs
# gigabytes.
_MOST_SECONDS = 30
_DEFAULT_NOTES: dict[Kind, str] = {
    "text": f'No text was given, so a default sentence is used. It is "{_DEFAULT_TEXT}" '
    "To use your own, add --text.",
    "image": "No image was given, so a generated pattern is used. For a photo, add --input FILE.",
    "audio": f"No audio was given, so {_SECONDS} s of a generated voice-like tone is used. "
    "For a recording, add --input FILE.",
}


@dataclass(frozen=True)
class Medium:
    """One batch of texts, one image or one recording. Without `content`, a generated default is used."""

    kind: Kind
    label: str
    content: Sequence[str] | Path | None = None

    def texts(self) -> list[str]:
        return list(self.content) if isinstance(self.content, Sequence) else [_DEFAULT_TEXT]

    def image(self, mode: str = "RGB") -> Any:
        from PIL import Image

        from layerlag.diagnose.inputs.images import decode

        if isinstance(self.content, Path):
            return decode(self.content, mode)
        random = np.random.default_rng(0)
        blobs = Image.fromarray(random.integers(0, 256, (12, 12, 3), np.uint8)).resize((_SIDE, _SIDE))
        grainy = np.asarray(blobs) + random.normal(0, 12, (_SIDE, _SIDE, 3))
        return Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).convert(mode)

    def audio(self, rate: int, notes: list[str]) -> np.ndarray:
        if isinstance(self.content, Path):
            values, is_whole = _read_audio(self.content, rate)
            notes += [] if is_whole else [f"Only the first {_MOST_SECONDS} s of {self.label} were used."]
            return values
        time = np.arange(_SECONDS * rate) / rate
        phase = 2 * np.pi * 140 * time + 20 * np.sin(2 * np.pi * time)
        voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
        noise = np.random.default_rng(0).normal(0, 0.005, time.size)
        return (0.1 * voice * np.sin(4 * np.pi * time) ** 2 + noise).astype(np.float32)


def media_among(inputs: Any, text: Sequence[str], notes: list[str]) -> tuple[list[Medium], list[Any]]:
    """Splits the user's inputs into text, image and audio, and everything else, such as arrays."""
    media, others = [Medium("text", counted(len(text), "text"), text)] if text else [], []
    for item in inputs if isinstance(inputs, list) else [] if inputs is None else [inputs]:
        path = Path(item) if isinstance(item, str | os.PathLike) else None
        files = [path] if path else []
        if path and is_folder(path):
            files = sorted(files_in(path), key=natural_key)
        kinds = {file: kind for file in files if (kind := _kind_of(file, file == path))}
        # In a folder that also holds images or audio, the text files are labels and not inputs.
        kinds = {file: kind for file, kind in kinds.items() if kind != "text"} or kinds
        for file, kind in kinds.items():
            media += _text_batches(file, notes) if kind == "text" else [Medium(kind, file.name, file)]
        others += [] if kinds else [item]
    return media, others


def mixed_kinds(others: Sequence[Any]) -> LayerlagError:
    """The error for text or audio given with --shape, image options or `others` (arrays or bad paths)."""
    if absent := [item for item in others if isinstance(item, str | Path) and not os.path.lexists(item)]:
        return LayerlagError(f"{absent[0]} does not exist. Check the path.")
    return LayerlagError(
        "Text and audio go through the folder's preprocessor, so they can't be combined with arrays, "
        "--shape or image options. Give one kind of input."
    )


def _kind_of(path: Path, named_by_user: bool = True) -> Kind | None:
    """The kind of media in a file, or None. A file found in a folder is text only if it ends in .txt."""
    from layerlag.diagnose.inputs.images import is_image  # Pillow is slow to import

    # Path.is_file would raise an error for a name that is too long.
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113
        return None
    if path.suffix.lower() == ".txt":
        return "text"
    if _is_audio(path):
        return "audio"
    return "image" if is_image(path) else "text" if named_by_user and _is_text(path) else None


def _is_text(path: Path) -> bool:
    """Whether a file is plain text.

    A file named like a model, an array or another non-text type doesn't count: it may be a failed download.
    """
    guessed = mimetypes.guess_type(path.name)[0] or "text/"
    head = read_head(path, 4096)
    is_plain = head and not re.search(rb"[\x00-\x08\x0e-\x1f]", head)
    return bool(is_plain) and guessed.startswith("text/") and not is_named_like_a_model(path)


def _text_batches(path: Path, notes: list[str]) -> Iterator[Medium]:
    lines = [line.rstrip("\r") for line in read_text(path, strict=True).split("\n") if line.strip()]
    if not lines:
        raise LayerlagError(f"{path} holds no text. Give a file with one text on each line.")
    if len(lines) > _MOST_LINES:
        notes.append(f"Only the first {_MOST_LINES} of {len(lines):,} lines were used, in {path.name}.")
    for start in range(0, min(len(lines), _MOST_LINES), _BATCH):
        batch = lines[start : start + _BATCH]
        span = f", texts {start + 1} to {start + len(batch)}" if lines[_BATCH:] else ""
        yield Medium("text", path.name + span, batch)


def _is_audio(path: Path) -> bool:
    return bool(re.match(_AUDIO_SIGNATURES, read_head(path, 12), re.DOTALL))


def _read_audio(path: Path, rate: int) -> tuple[np.ndarray, bool]:
    """Returns the start of a recording as mono float32 at `rate`, and whether that is all of it."""
    soundfile, soxr = (import_optional(name, name, "hf") for name in ("soundfile", "soxr"))
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            frames = file.read(_MOST_SECONDS * file.samplerate, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise LayerlagError(
            f"{path} can't be read as audio ({error.error_string.rstrip('.')}). "
            "Give a WAV, FLAC, Ogg or MP3 file."
        ) from None
    if not frames.size or not np.isfinite(frames).all():
        fault = "holds values that are not finite" if frames.size else "holds no sound"
        raise LayerlagError(f"{path} {fault}. Give another recording.")
    mono = frames.mean(axis=1)
    resampled = mono if file.samplerate == rate else soxr.resample(mono, file.samplerate, rate)
    return resampled, len(mono) >= file.frames


# The kind of media behind each of transformers' input names.
KINDS: dict[str, Kind] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_features": "audio",
    "input_values": "audio",
}
# Arguments that keep `from_pretrained` from downloading anything or running the folder's code.
LOCAL = {"local_files_only": True, "trust_remote_code": False}
_TOKENIZERS = ("tokenizer", "vocab.", "spiece.", "sentencepiece.")
_PREPROCESSORS = ("preprocessor_config.json", "processor_config.json")
_NO_LIMIT = 1 << 30


@dataclass
class Preprocessor:
    folder: ModelFolder
    pads_left: bool = False  # text generation needs prompts that are padded on the left
    notes: list[str] = field(default_factory=list)
    _loaded: dict[str, Any] = field(default_factory=dict)

    def has(self, kind: Kind) -> bool:
        if self.folder.library == "timm":
            return kind == "image"
        names = _TOKENIZERS if kind == "text" else _PREPROCESSORS
        return any(file.name.startswith(names) for file in files_in(self.folder.parts[0]))

    def makes_token_types(self) -> bool:
        with library_errors(self.folder, "has a tokenizer that doesn't load", "Repair it or remove it"):
            return self.has("text") and "token_type_ids" in self.load("AutoTokenizer").model_input_names

    def samples(self, media: Sequence[Medium], needed: Collection[Kind], taken: Collection[Kind]) -> Samples:
        """Makes the samples to run. Sample n has the nth text batch, the nth image and the nth recording.

        A kind with fewer items than the others repeats them. `taken` are the kinds that the model accepts. A
        `needed` kind that was not given gets a default.
        """
        for item in media:
            if item.kind not in taken:
                raise LayerlagError(
                    f"{self.folder.name} takes {listed(taken) or 'only arrays'}, and was given {item.kind} "
                    f"({item.label}). Give an input of its kind."
                )
        columns = {kind: [item for item in media if item.kind == kind] for kind in taken}
        for kind in needed:
            if not columns[kind]:
                self.notes.append(_DEFAULT_NOTES[kind])
                columns[kind] = [Medium(kind, f"the default {kind}")]
        rows = [
            {kind: column[index % len(column)] for kind, column in columns.items() if column}
            for index in range(max(map(len, columns.values())))
        ]
        samples = [Sample(" + ".join(item.label for item in row.values()), self._feeds(row)) for row in rows]
        return Samples(samples, not media, list(dict.fromkeys(self.notes)))

    def encode(self, row: Mapping[Kind, Medium]) -> Mapping[str, Any]:
        if self.folder.library == "timm":
            return {"pixel_values": self._timm_pixels(row["image"])}
        feeds: dict[str, Any] = {}
        if "image" in row:
            image = row["image"].image("L" if self.folder.config.get("num_channels") == 1 else "RGB")
            feeds |= self.load("AutoImageProcessor")([image], return_tensors="np")
        if "audio" in row:
            rate = (extractor := self.load("AutoFeatureExtractor")).sampling_rate
            feeds |= extractor(row["audio"].audio(rate, self.notes), sampling_rate=rate, return_tensors="np")
        if "text" not in row:
            return feeds
        texts = row["text"].texts()
        # A vision-language model needs an image token in the text, which only AutoProcessor expands.
        if "image" in row and (marker := getattr(whole := self.load("AutoProcessor"), "image_token", None)):
            texts = [text if str(marker) in text else f"{marker}{text}" for text in texts]
            options = self._tokenizer_options(whole.tokenizer, texts)
            return whole(text=texts, images=[[image]] * len(texts), **options, return_tensors="np")
        tokenizer = self.load("AutoTokenizer")
        return {**feeds, **tokenizer(texts, **self._tokenizer_options(tokenizer, texts), return_tensors="np")}

    def _feeds(self, row: Mapping[Kind, Medium]) -> dict[str, np.ndarray]:
        labels = listed(item.label for item in row.values())
        for kind in row:
            if not self.has(kind):
                raise LayerlagError(
                    f"{self.folder.name} has no {'tokenizer' if kind == 'text' else 'preprocessor'} to read "
                    f"{labels}. Save it in the folder, or give arrays with --input FILE.npz."
                )
        with library_errors(self.folder, f"can't preprocess {labels}", "Give arrays with --input FILE.npz"):
            encoded = self.encode(row)
        feeds = {name: np.array(as_array(x), order="C") for name, x in encoded.items() if hasattr(x, "shape")}
        if not all(value.size for value in feeds.values()):
            raise LayerlagError(
                f"{labels} is empty once preprocessed, so nothing would be computed. Give a longer input."
            )
        return feeds

    def load(self, loader: str) -> Any:
        """Loads from the folder with transformers' class named `loader`, such as AutoTokenizer."""
        if loader not in self._loaded:
            kind = getattr(import_optional("transformers", "transformers", "hf"), loader)
            self._loaded[loader] = kind.from_pretrained(os.fspath(self.folder.parts[0].absolute()), **LOCAL)
        return self._loaded[loader]

    def _tokenizer_options(self, tokenizer: Any, texts: Sequence[str]) -> dict[str, Any]:
        """The tokenizer arguments that pad the texts into one batch and cut them to the model's limit."""
        if tokenizer.pad_token is None and texts[1:]:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        if self.pads_left:
            tokenizer.padding_side = "left"
        positions = (self.folder.config.get(key) for key in ("max_position_embeddings", "n_positions"))
        limit = min(
            tokenizer.model_max_length, _NO_LIMIT, *(n for n in positions if isinstance(n, int) and n > 0)
        )
        options = {"padding": bool(texts[1:]), "return_attention_mask": True if texts[1:] else None}
        if max(map(len, tokenizer(texts, verbose=False)["input_ids"])) <= limit:
            return options
        self.notes.append(f"A text was cut to the {limit:,} tokens that the model takes.")
        return {**options, "truncation": True, "max_length": limit}

    def _timm_pixels(self, medium: Medium) -> Any:
        data = import_optional("timm.data", "timm", "hf")
        config = self.folder.config
        settings = data.resolve_data_config(pretrained_cfg=config.get("pretrained_cfg", config))
        image = medium.image("L" if settings["input_size"][0] == 1 else "RGB")
        return data.create_transform(**settings)(image)[None]


@contextmanager
def quietly(folder: ModelFolder) -> Iterator[None]:
    """Hides the libraries' warnings and progress bars, which concern calls that the user didn't make."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if folder.library != "timm":
            settings = import_optional("transformers", "transformers", "hf").logging
            if settings.is_progress_bar_enabled():
                settings.disable_progress_bar()
                stack.callback(settings.enable_progress_bar)
        for logger in map(logging.getLogger, ("transformers", "sentence_transformers", "timm")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


@contextmanager
def library_errors(folder: ModelFolder, fault: str, step: str) -> Iterator[None]:
    """Turns a library's errors, except MemoryError, into a LayerlagError. `step` says what to do next."""
    try:
        yield
    except (LayerlagError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise needs_code(folder, "its library asks for trust_remote_code") from None
        if re.search("JSON|Unicode|line 1 column 1", f"{type(error).__name__}: {error}"):
            _check_no_byte_order_mark(folder)
        cause = " ".join(str(error).strip().split("\n\n")[0].split())[:300].rstrip(".")
        raise LayerlagError(f"{folder.name} {fault} ({type(error).__name__}: {cause}). {step}.") from error


def _check_no_byte_order_mark(folder: ModelFolder) -> None:
    for file in files_under(folder.path):
        if file.suffix == ".json" and has_byte_order_mark(file):
            raise LayerlagError(
                f"{file} starts with a byte-order mark, and {folder.library} doesn't read such a file. "
                "Save it as UTF-8 without the mark."
            ) from None
