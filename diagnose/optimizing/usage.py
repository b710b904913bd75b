"""The lines of Python that load and run a model folder that `optimize` wrote.

They need only the engine (the runtime, such as onnxruntime) and the library that preprocesses the inputs.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import helper

from layerlag.diagnose.formats.hub import ModelFolder
from layerlag.diagnose.formats.onnx.saving import read_header
from layerlag.diagnose.inputs.media import KINDS, Kind, Medium, Preprocessor, library_errors, quietly
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.errors import LayerlagError

# For each engine: its library, the line that loads the file, and the lines that compute one output.
_ENGINES = {
    "onnxruntime": (
        "onnxruntime",
        "session = onnxruntime.InferenceSession({path})",
        "output = session.run([{output}], feeds)[0]",
    ),
    "openvino": (
        "openvino",
        'model = openvino.compile_model({path}, "CPU", {{"INFERENCE_PRECISION_HINT": "f32"}})',
        "output = model(feeds)[{output}]",
    ),
    "opencv": (
        "cv2",
        "net = cv2.dnn.readNetFromONNX({path})",
        "for name, array in feeds.items():\n    net.setInput(array, name)\n\noutput = net.forward({output})",
    ),
}
_NUMPY, _PILLOW = "import numpy as np", "from PIL import Image"
_IMAGE = 'image = Image.new("{mode}", (640, 480))  # or Image.open(FILE).convert("{mode}")'


@dataclass
class _Code:
    imports: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def add(self, line: str, *imports: str) -> None:
        self.lines.append(line)
        self.imports += imports

    def __str__(self) -> str:
        imports = sorted(set(self.imports), key=lambda line: (line.startswith("from"), line))
        return "\n".join([*imports, *self.lines])


def usage_lines(folder: ModelFolder, file: Path, engine: str, sample: Feeds) -> str | None:
    """`folder` is the written folder, and `file` its ONNX model. `sample` is an input that it takes.

    Returns None for a model with an input that is not a tensor, such as a sequence.
    """
    graph = read_header(file).graph
    if not all(value.type.HasField("tensor_type") for value in graph.input):
        return None
    inputs = {value.name: value.type.tensor_type for value in graph.input}
    code, made = _preprocessing(folder, inputs)
    feeds = {name: _feed(code, name, kind, made, sample) for name, kind in inputs.items()}
    if plain := [name for name, text in feeds.items() if text == f"inputs[{literal(name)}]"]:
        code.add(f"feeds = {{name: inputs[name] for name in {literal(plain)}}}")
    else:
        code.add("feeds = {}")
    for name in (name for name in feeds if name not in plain):
        code.add(f"feeds[{literal(name)}] = {feeds[name]}")
    outputs = [value.name for value in graph.output]
    output = outputs[-1] if folder.library == "sentence-transformers" else outputs[0]
    library, *steps = _ENGINES[engine]
    code.add("\n".join(steps).format(path=literal(str(file)), output=literal(output)), f"import {library}")
    return str(code)


def literal(value: str | Sequence[str]) -> str:
    """A Python literal for a string or a list of strings, with any control character escaped."""
    if not isinstance(value, str):
        return f"[{', '.join(map(literal, value))}]"
    return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(value)


def _preprocessing(folder: ModelFolder, inputs: Mapping[str, onnx.TypeProto.Tensor]) -> tuple[_Code, Feeds]:
    """Returns the snippet's lines that preprocess an example, and the arrays that the preprocessor makes.

    Both are empty if the folder has no working preprocessor.
    """
    preprocessor, code = Preprocessor(folder), _Code()
    if kinds := list(dict.fromkeys(KINDS[name] for name in inputs if name in KINDS)):
        # If the user gave arrays, the preprocessor has not been used yet and may fail, which is no error.
        with suppress(LayerlagError), quietly(folder), library_errors(folder, "can't preprocess", ""):
            _add_preprocessing(code, preprocessor, kinds, inputs)
            return code, preprocessor.samples([], kinds, kinds).samples[0].feeds
    return _Code(), {}


def _add_preprocessing(
    code: _Code,
    preprocessor: Preprocessor,
    kinds: Sequence[Kind],
    inputs: Mapping[str, onnx.TypeProto.Tensor],
) -> None:
    folder = preprocessor.folder
    if folder.library == "timm":
        config = folder.config.get("pretrained_cfg", folder.config)
        part = '["pretrained_cfg"]' if "pretrained_cfg" in folder.config else ""
        code.add(
            f"config = json.load(open({literal(str(folder.path / 'config.json'))})){part}", "import json"
        )
        code.add("settings = timm.data.resolve_data_config(pretrained_cfg=config)", "import timm")
        code.add(_IMAGE.format(mode="L" if config.get("input_size", [3])[0] == 1 else "RGB"), _PILLOW)
        code.add('inputs = {"pixel_values": timm.data.create_transform(**settings)(image)[None].numpy()}')
        return
    loaders = {"text": "AutoTokenizer", "image": "AutoImageProcessor", "audio": "AutoFeatureExtractor"}
    loader = "AutoProcessor" if kinds[1:] else loaders[kinds[0]]
    path, arguments = literal(str(folder.parts[0])), []
    code.add(f"preprocess = {loader}.from_pretrained({path})", f"from transformers import {loader}")
    if "text" in kinds:
        marker = getattr(preprocessor.load(loader), "image_token", "") if "image" in kinds else ""
        texts, options = _text_arguments(preprocessor, inputs["input_ids"], str(marker))
        arguments += [f"text={texts}", *options]
    if "image" in kinds:
        code.add(_IMAGE.format(mode="L" if folder.config.get("num_channels") == 1 else "RGB"), _PILLOW)
        arguments.append("images=[image]")
    if "audio" in kinds:
        rate = preprocessor.load("AutoFeatureExtractor").sampling_rate
        code.add(f"audio = np.zeros(3 * {rate}, np.float32)  # or your own mono recording", _NUMPY)
        arguments += ["audio=audio" if kinds[1:] else "audio", f"sampling_rate={rate}"]
    code.add(f'inputs = preprocess({", ".join(arguments)}, return_tensors="np")')


def _text_arguments(
    preprocessor: Preprocessor, tokens: onnx.TypeProto.Tensor, marker: str
) -> tuple[str, list[str]]:
    """An example text, and the tokenizer's options. Both follow sentence-transformers' settings, if any."""
    folder, can_pad = preprocessor.folder, preprocessor.load("AutoTokenizer").pad_token is not None
    settings = folder.settings("config_sentence_transformers.json")
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
    fixed = tokens.shape.dim[-1].dim_value if tokens.shape.dim else 0
    stage = folder.parts[0].relative_to(folder.path) / "sentence_bert_config.json"
    limit = fixed or folder.settings(str(stage)).get("max_seq_length")
    options = ['padding="max_length"' if fixed else "padding=True"] if can_pad else []
    options += ["truncation=True", *([f"max_length={limit}"] if limit else [])]
    text = Medium("text", "").texts()[0] if fixed else "Your text"
    return literal([marker + prompt + text]), options


def _feed(code: _Code, name: str, kind: onnx.TypeProto.Tensor, made: Feeds, sample: Feeds) -> str:
    """The Python expression for one input of the model. `made` holds the preprocessor's arrays."""
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
    if name in made:
        return f"inputs[{literal(name)}]" + ("" if made[name].dtype == dtype else f'.astype("{dtype}")')
    code.imports.append(_NUMPY)
    if name == "position_ids" and "input_ids" in made:
        return f'np.indices(inputs["input_ids"].shape, "{dtype}")[1]'
    like = {"attention_mask": "ones", "token_type_ids": "zeros"}
    if name in like and "input_ids" in made:
        return f'np.{like[name]}_like(inputs["input_ids"], "{dtype}")'
    given = sample.get(name)
    shape = [axis.dim_value or 1 for axis in kind.shape.dim] if given is None else [*given.shape]
    if made and len(shape) > 1:
        shape[0] = 1  # the batch of the preprocessed example
    if name == "decoder_input_ids" and given is not None and given.size:
        return f'np.full({tuple(shape)}, {given.flat[0]}, "{dtype}")  # the start token'
    return f'np.{"ones" if "mask" in name else "zeros"}({tuple(shape)}, "{dtype}")'
