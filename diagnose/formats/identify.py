"""Identifies a file's format from its first bytes, and sorts a folder's files by format.

Formats that layerlag doesn't read are recognised too, so that the error can say what to do instead.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from layerlag.diagnose.formats.names import natural_key
from layerlag.diagnose.formats.reader import read_head
from layerlag.diagnose.formats.registry import FORMATS, Format, is_named_like_a_model, sibling
from layerlag.diagnose.formats.validation import PlaceholderError, check_not_placeholder
from layerlag.kernels.errors import LayerlagError

_HEAD_BYTES = 4096
_UNPACK = "Unpack it first."
_CONVERT = "Export the model to ONNX or safetensors."
_NOT_MODELS = (
    (rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!", "a compressed archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"PK\x03\x04", "a zip archive that holds no PyTorch, Keras or NumPy data", _UNPACK),
    (rb"\x89HDF", "an HDF5 file that Keras did not write", _CONVERT),
    (rb"\x80[\x02-\x05]", "a plain Python pickle, which can't be read without running its code", _CONVERT),
    (rb"\x00{64}", "blank at its start, as an interrupted download can be", "Download it again."),
)


class UnknownFormatError(LayerlagError):
    """The file's content matches no signature that this module knows."""


@dataclass(frozen=True)
class Identified:
    """A file and its format."""

    path: Path
    format: Format
    # True for a file with a graph and no weights: an MXNet symbol or a Caffe prototxt.
    is_graph: bool = False


def identify(path: Path) -> Identified:
    """The file's format. For any other file, raises an error that says what the file seems to be."""
    head = _head(path)
    if text := _text_graph_beside(path):
        return identify(text)
    if foreign := _foreign_by_signature(head):
        raise LayerlagError(foreign.refusal(path))
    # Trying a format imports its module, so try ONNX first for a .onnx file to save the other imports.
    first = "onnx" if path.suffix == ".onnx" else None
    for entry in sorted(FORMATS, key=lambda each: each.name != first):
        if head and entry.weights.recognises(path, head):
            return Identified(path, entry)
    check_not_placeholder(path, head)
    for entry in FORMATS:
        has_graph_files = entry.graph_naming and entry.graph_format == entry.name
        if has_graph_files and entry.graphs.recognises_graph(path, head):
            return Identified(path, entry, is_graph=True)
    if foreign := _foreign_by_name(path, head):
        raise UnknownFormatError(foreign.refusal(path))
    for pattern, what, step in _NOT_MODELS:
        if re.match(pattern, head, re.DOTALL):
            raise LayerlagError(f"{path} is {what}. {step}")
    short = f" It has only {len(head)} bytes, so it may be truncated." if len(head) < 32 else ""
    if path.suffix.lower() == ".bin":
        short += f" OpenVINO's weights need {path.stem}.xml beside them, and ncnn's {path.stem}.param."
    raise UnknownFormatError(
        f"{path} is not in a format that layerlag reads.{short} "
        "Give an ONNX, PyTorch, safetensors, GGUF, Keras, TFLite, OpenVINO, ncnn, MXNet, Caffe or NumPy file."
    )


def _text_graph_beside(path: Path) -> Path | None:
    """For a .bin, the OpenVINO .xml or ncnn .param beside it. The .bin has no header to identify it by."""
    for entry in FORMATS if path.suffix.lower() == ".bin" else ():
        if entry.text_suffix and os.path.isfile(text := sibling(path, entry.text_suffix)):  # noqa: PTH113
            head = _head(text)
            is_placeholder = not head or head.startswith(b"version https://git-lfs")
            if is_placeholder or entry.weights.recognises(text, head):
                return text
    return None


def _head(path: Path) -> bytes:
    try:
        # Opening a named pipe would block until something writes to it.
        if path.exists() and not path.is_file():
            raise LayerlagError(f"{path} is not a regular file. Give the path of a model file.")
        return read_head(path, _HEAD_BYTES)
    except FileNotFoundError:
        cause = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        raise LayerlagError(f"{path} {cause}. Check the path.") from None
    except OSError as error:
        raise LayerlagError(
            f"{path} can't be read: {error.strerror}. Check the path and its permissions."
        ) from None


class ForeignFormat(NamedTuple):
    """A model format that layerlag recognises but doesn't read."""

    what: str
    step: str  # the advice to the user
    # A pattern that is searched for in the lower-case path. The default never matches.
    name: str = "(?!)"
    # A pattern for the file's first bytes, if the format has a magic number. The default never matches.
    signature: bytes = b"(?!)"

    def refusal(self, path: Path) -> str:
        return f"{path} is {self.what}, which layerlag does not read. {self.step}"


_GIVE_ORIGINAL = "It can't be converted back, so give the model that it was made from."
_ORIGINAL_OR_RUN = f"{_GIVE_ORIGINAL} Or count the program that runs it: layerlag run -- COMMAND"
_EXPORT = "Export it to ONNX or safetensors, or count the program that runs it: layerlag run -- COMMAND"
_TF2ONNX = "Convert it: python -m tf2onnx.convert {} --output model.onnx"
_TF2ONNX_NAMES = "--inputs NAME:0 --outputs NAME:0"
_RARE = "armnn bmodel cntk cvimodel dlc hef kmodel litertlm llamafile mge mindir nnp rknn t7 tnnmodel xmodel"
_FOREIGN_FORMATS = (
    ForeignFormat(
        "a Paddle model",
        "Convert it: paddle2onnx --model_dir FOLDER --model_filename GRAPH --params_filename NAME.pdiparams "
        "--save_file model.onnx",
        r"\.(pdmodel|pdiparams)$|(^|/)__model__$",
    ),
    ForeignFormat("a Paddle checkpoint", "Save it with safetensors.paddle.save_file.", r"\.pdparams$"),
    ForeignFormat("an MNN model", _ORIGINAL_OR_RUN, r"\.mnn(\.weight)?$"),
    ForeignFormat("a Core ML model", _GIVE_ORIGINAL, r"\.mlmodel$|\.(mlpackage|mlmodelc)(/.*\.bin)?$"),
    ForeignFormat("a TensorRT engine", _GIVE_ORIGINAL, r"\.(trt|engine|plan)$", rb"[fp]trt.{0,3}\x00"),
    ForeignFormat(
        "a TensorFlow SavedModel",
        _TF2ONNX.format("--saved-model FOLDER"),
        r"(^|/)(saved_model\.pb|variables\.data-\d+-of-\d+)$",
    ),
    ForeignFormat(
        "a TensorFlow checkpoint",
        "Restore it in TensorFlow, and export the model to ONNX with tf2onnx.",
        r"\.data-\d+-of-\d+$|\.ckpt(-\d+)?\.(index|meta)$",
    ),
    ForeignFormat(
        "a TensorFlow graph",
        _TF2ONNX.format(f"--graphdef FILE {_TF2ONNX_NAMES}"),
        r"(^|/)frozen[^/]*\.pb$",
        rb"\n.{1,3}\n.{1,200}\x12(\x0bPlaceholder|\x05Const)[\"*]",
    ),
    ForeignFormat("a TensorFlow.js model", _TF2ONNX.format("--tfjs model.json"), r"shard\d+of\d+(\.bin)?$"),
    ForeignFormat(
        "a Flax checkpoint", "Save it with safetensors.flax.save_file.", r"flax_model[^/]*\.msgpack$"
    ),
    ForeignFormat("a NeMo archive", "Unpack it with tar, and give its model_weights.ckpt.", r"\.nemo$"),
    ForeignFormat(
        "a GGML file",
        "For a LLaMA model, make it GGUF with llama.cpp's convert_llama_ggml_to_gguf.py. "
        "For any, count the program that runs it: layerlag run -- COMMAND",
        r"\.ggml$",
        rb"(lmgg|fmgg|tjgg|algg).{0,3}\x00",
    ),
    ForeignFormat("an ExecuTorch program", _ORIGINAL_OR_RUN, r"\.pte$", rb"...\x00ET\d\d"),
    ForeignFormat("a PyTorch Mobile flatbuffer", _ORIGINAL_OR_RUN, signature=rb"...\x00PTMF"),
    ForeignFormat("a model in ONNX Runtime's own format", _ORIGINAL_OR_RUN, r"\.ort$", rb"...\x00ORTM"),
    ForeignFormat("probably a model in an unknown format", _EXPORT, rf"\.({_RARE.replace(' ', '|')}|uff)$"),
)
# Files other than models have these suffixes too, so such a file is taken for a model only if it is binary.
_SHARED_SUFFIXES = "lite mar ms om ot task weights"
# Data sets and logs often have these suffixes too, so the name must also contain one of the _MODEL_WORDS.
_CONTAINERS = "bin dat h5 hdf5 joblib msgpack pb pickle pkl tar tgz zip"
_MODEL_WORDS = r"(model|weights?|checkpoint|ckpt|frozen\w*|coremldata)([-_.\d]|final|best|last)*"
_ARCHIVE_SUFFIX = r"(\.(7z|bz2|gz|tar|xz|zip|zst))"
_MODEL_IN_CONTAINER = rf"{_MODEL_WORDS}\.({_CONTAINERS.replace(' ', '|')})"
_LIKELY_MODEL_NAME = re.compile(
    rf"(\.({_SHARED_SUFFIXES.replace(' ', '|')})|{_MODEL_IN_CONTAINER}){_ARCHIVE_SUFFIX}*$"
)


def _foreign_by_signature(head: bytes) -> ForeignFormat | None:
    return next((entry for entry in _FOREIGN_FORMATS if re.match(entry.signature, head, re.DOTALL)), None)


def _foreign_by_name(path: Path, head: bytes = b"") -> ForeignFormat | None:
    """The format that the name suggests, for a file or folder whose content was not recognised."""
    # TensorRT's engines are binary, so a text file with one of their suffixes is something else.
    if _is_text(head) and path.suffix.lower() in (".engine", ".plan"):
        return None
    return next((entry for entry in _FOREIGN_FORMATS if re.search(entry.name, path.as_posix().lower())), None)


def foreign_model(path: Path) -> ForeignFormat | None:
    """Guess the format of a file that `identify` refused. None if the file is probably not a model."""
    head = b""
    with suppress(OSError):  # an unreadable file is judged by its name alone
        if path.is_file():
            head = read_head(path, _HEAD_BYTES)
    if known := _foreign_by_signature(head) or _foreign_by_name(path, head):
        return known
    unpacked = re.sub(f"{_ARCHIVE_SUFFIX}+$", "", name := path.name.lower())
    is_ours = any(entry.is_model and unpacked.endswith(entry.suffixes) for entry in FORMATS)
    if is_ours or (unpacked != name and _foreign_by_name(Path(unpacked))):
        return ForeignFormat("a packed model", _UNPACK)
    is_likely = _LIKELY_MODEL_NAME.search(name) and not _is_text(head)
    return ForeignFormat("probably a model in an unknown format", _EXPORT) if is_likely else None


def _is_text(head: bytes) -> bool:
    return bool(head) and not re.search(rb"[\x00-\x08\x0e-\x1a]|\Aversion https://git-lfs", head)


# Hugging Face's trainer saves its options in PyTorch's format, beside the weights of every checkpoint.
_IGNORED_NAMES = ("training_args.bin",)


class Folder:
    """Sorts `paths` into weights files and graph files, each ordered by name, with 9 before 10.

    A file that can't be identified goes to `errors` if it is named like a model, and else to `unidentified`.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self.weights: list[Identified] = []
        self.graphs: list[Identified] = []
        self.errors: dict[Path, LayerlagError] = {}
        self.unidentified: list[Path] = []
        for path in sorted((path for path in paths if path.name not in _IGNORED_NAMES), key=natural_key):
            try:
                found = identify(path)
                (self.graphs if found.is_graph else self.weights).append(found)
            except LayerlagError as error:
                if is_named_like_a_model(path, loosely=isinstance(error, PlaceholderError)):
                    self.errors[path] = error
                else:
                    self.unidentified.append(path)
        # Remove duplicates: `identify` returns the same result for a .bin and for its .xml or .param.
        self.weights = list(dict.fromkeys(self.weights))


def is_folder(path: str | os.PathLike[str]) -> bool:
    """Like Path.is_dir, but False instead of an error for a name that is too long or a loop of links."""
    return os.path.isdir(path)  # noqa: PTH112


def files_in(folder: Path) -> list[Path]:
    """The files directly in `folder`, without hidden ones. Empty if the folder can't be listed."""
    try:
        with os.scandir(folder) as entries:
            return [folder / entry.name for entry in entries if entry.name[0] != "." and not is_folder(entry)]
    except OSError:
        return []


def without_parts(files: Sequence[Identified]) -> list[Identified]:
    """`files` without the shards whose index file, or whose first part, is also among them."""
    parts: set[Path] = set()
    for found in files:
        if found.format.has_shards:
            with suppress(LayerlagError):  # the error is raised again when the file is read
                parts.update(found.format.weights.shard_paths(found.path))
    return [found for found in files if found.path not in parts or found.format.name == "shards"]
