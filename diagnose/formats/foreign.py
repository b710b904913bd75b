"""Models in formats that layerlag doesn't read, told apart from the other files that lie beside a model."""

import re
from contextlib import suppress
from pathlib import Path

from layerlag.diagnose.formats.registry import FORMATS

_HEAD_BYTES = 4096
_SIGNATURES = {
    "a GGUF file": rb"GGUF[\x00-\x09]",
    "a GGML file": rb"(lmgg|fmgg|tjgg|algg).{0,3}\x00",
    "a TensorFlow Lite file": rb"...\x00TFL3",
    "an ExecuTorch program": rb"...\x00ET\d\d",
    "a TensorRT engine": rb"[fp]trt.{0,3}\x00",
    "a model in ONNX Runtime's own format": rb"...\x00ORTM",
    "a Keras file": rb"\x89HDF.*(keras_version|layer_names|model_weights|\x00layers\x00)",
    "a TensorFlow graph": rb"\n.{1,3}\n.{1,200}\x12(\x0bPlaceholder|\x05Const)[\"*]",
    "an ncnn model": rb"7767517\s+\d+\s+\d+\s",
    "an OpenVINO model": rb"(<\?xml[^>]*>)?\s*<net\s[^>]*version=",
}
# Most formats have no signature, or one that they share with any other flatbuffer, protobuf or zip.
_SUFFIXES = (
    "armnn bmodel cntk cvimodel dlc ggml gguf hef keras kmodel litertlm llamafile mge mindir mlmodel mnn "
    "nemo nnp ort pdiparams pdmodel pdparams pt2 pte ptl rknn t7 tflite tnnmodel torchscript trt uff xmodel"
)
# Notes and scripts use these too, so text doesn't count.
_SHARED_SUFFIXES = r"engine lite mar ms om ot plan task weights data-\d+-of-\d+"
# These hold data sets, options and logs as often, so the rest of the name has to say that it is a model.
_CONTAINERS = "bin dat h5 hdf5 joblib msgpack pb pickle pkl tar tgz zip"
_MODEL_WORDS = r"(model|weights?|checkpoint|ckpt|frozen\w*|coremldata|shard\d+of)([-_.\d]|final|best|last)*"
_PACKED = r"(\.(7z|bz2|gz|tar|xz|zip|zst))"
_CERTAIN = re.compile(rf"\.({_SUFFIXES.replace(' ', '|')})$")
_CONTAINED = rf"{_MODEL_WORDS}\.({_CONTAINERS.replace(' ', '|')})"
_LIKELY = re.compile(rf"(\.({_SHARED_SUFFIXES.replace(' ', '|')})|{_CONTAINED}){_PACKED}*$")


def foreign_format(head: bytes) -> str | None:
    return next((what for what, pattern in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), None)


def foreign_model(path: Path) -> str | None:
    """What a file that layerlag can't identify is, if it seems to be a model."""
    head = b""
    with suppress(OSError):  # its name is then all there is to go by
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
    if what := foreign_format(head):
        return what
    unpacked = re.sub(f"{_PACKED}+$", "", name := path.name.lower())
    if any(entry.is_model and unpacked.endswith(entry.suffixes) for entry in FORMATS):
        return "a packed model"
    is_text = head and not re.search(rb"[\x00-\x08\x0e-\x1a]|\Aversion https://git-lfs", head)
    is_model = _CERTAIN.search(unpacked) or (_LIKELY.search(name) and not is_text)
    return "a model, by its name" if is_model else None
