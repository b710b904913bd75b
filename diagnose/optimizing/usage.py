"""The lines of Python that load and run a model folder that `optimize` wrote.

They need only the engine (the runtime, such as onnxruntime) and the library that preprocesses the inputs.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx
from onnx import helper

from layerlag.diagnose.base.wording import literal
from layerlag.diagnose.formats.hub import ModelFolder
from layerlag.diagnose.formats.onnx.saving import read_header
from layerlag.diagnose.inputs.media import KINDS, Kind, Medium, Preprocessor, library_errors, quietly
from layerlag.diagnose.model.values import Feeds, shapes_of
from layerlag.diagnose.optimizing.sentence_stages import EMBEDDING, has_pooling, stage_lines
from layerlag.kernels.errors import LayerlagError

# For each engine: its library, the lines that load the file, and the expressions for one output and for the
# outputs in the list `names`.
_ENGINES = {
    "onnxruntime": (
        "onnxruntime",
        "session = onnxruntime.InferenceSession({path})",
        "session.run([{name}], feeds)[0]",
        "dict(zip(names, session.run(names, feeds)))",
    ),
    "openvino": (
        "openvino",
        'model = openvino.compile_model({path}, "CPU", {{"INFERENCE_PRECISION_HINT": "f32"}})\n'
        "request = model.create_infer_request()\n"
        "request.start_async(feeds)  # infer() would hide errors on one thread\n"
        "request.wait()",
        "request.results[{name}]",
        "{name: request.results[name] for name in names}",
    ),
    "opencv": (
        "cv2",
        "net = cv2.dnn.readNetFromONNX({path})\n"
        "for name, array in feeds.items():\n    net.setInput(array, name)\n",
        "net.forward({name})",
        "dict(zip(names, net.forward(names)))",
    ),
}
_NUMPY, _PILLOW = "import numpy as np", "from PIL import Image"
_IMAGE = 'image = Image.new("{mode}", {size})  # or Image.open(FILE).convert("{mode}")'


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
    code, made = _preprocessing(folder, inputs, sample)
    feeds = {name: _feed(code, name, kind, made, sample) for name, kind in inputs.items()}
    if plain := [name for name, text in feeds.items() if text == f"inputs[{literal(name)}]"]:
        code.add(f"feeds = {{name: inputs[name] for name in {literal(plain)}}}")
    else:
        code.add("feeds = {}")
    for name in (name for name in feeds if name not in plain):
        code.add(f"feeds[{literal(name)}] = {feeds[name]}")
    library, loading, one, several = _ENGINES[engine]
    code.add(loading.format(path=literal(str(file))), f"import {library}")
    names = _useful_outputs(folder, [value.name for value in graph.output])
    if names[1:]:
        code.add(f"names = {literal(names)}\noutputs = {several}")
    else:
        code.add(f"output = {one.format(name=literal(names[0]))}")
    if has_pooling(folder) and names != [EMBEDDING] and "attention_mask" in made:
        for line in stage_lines(folder, bool(_default_prompt(folder))):
            code.add(line, _NUMPY, *["import safetensors.numpy"] * line.startswith("dense"))
    return str(code)


def _useful_outputs(folder: ModelFolder, names: list[str]) -> list[str]:
    """Leaves out a key-value cache, and a sentence model's or an encoder-decoder's intermediate results."""
    if has_pooling(folder):
        return [EMBEDDING] if EMBEDDING in names else names[:1]
    return [name for name in names if not name.startswith(("present.", "encoder_"))] or names


def _preprocessing(
    folder: ModelFolder, inputs: Mapping[str, onnx.TypeProto.Tensor], sample: Feeds
) -> tuple[_Code, Feeds]:
    """Returns the snippet's lines that preprocess an example, and the arrays that the preprocessor makes.

    Both are empty if the folder has no working preprocessor.
    """
    preprocessor, code = Preprocessor(folder), _Code()
    if kinds := list(dict.fromkeys(KINDS[name] for name in inputs if name in KINDS)):
        # If the user gave arrays, the preprocessor has not been used yet and may fail, which is no error.
        with suppress(LayerlagError), quietly(folder), library_errors(folder, "can't preprocess", ""):
            _add_preprocessing(code, preprocessor, kinds, inputs, sample)
            return code, preprocessor.samples([], kinds, kinds).samples[0].feeds
    return _Code(), {}


def _add_preprocessing(
    code: _Code,
    preprocessor: Preprocessor,
    kinds: Sequence[Kind],
    inputs: Mapping[str, onnx.TypeProto.Tensor],
    sample: Feeds,
) -> None:
    """The example image or recording has the size of `sample`, since the model may refuse other sizes."""
    folder, shapes = preprocessor.folder, shapes_of(sample)
    pixels = shapes.get("pixel_values", ())
    image = partial(_IMAGE.format, size=(pixels[3], pixels[2]) if len(pixels) == 4 else (640, 480))
    if folder.library == "timm":
        config = folder.config.get("pretrained_cfg", folder.config)
        part = '["pretrained_cfg"]' if "pretrained_cfg" in folder.config else ""
        code.add(
            f"config = json.load(open({literal(str(folder.path / 'config.json'))})){part}", "import json"
        )
        code.add("settings = timm.data.resolve_data_config(pretrained_cfg=config)", "import timm")
        code.add(image(mode="L" if config.get("input_size", [3])[0] == 1 else "RGB"), _PILLOW)
        code.add('inputs = {"pixel_values": timm.data.create_transform(**settings)(image)[None].numpy()}')
        return
    loaders = {"text": "AutoTokenizer", "image": "AutoImageProcessor", "audio": "AutoFeatureExtractor"}
    loader = "AutoProcessor" if kinds[1:] else loaders[kinds[0]]
    path, arguments = literal(str(folder.parts[0])), []
    code.add(f"preprocess = {loader}.from_pretrained({path})", f"from transformers import {loader}")
    if "text" in kinds:
        marker = getattr(preprocessor.load(loader), "image_token", "") if "image" in kinds else ""
        tokenizer = preprocessor.load("AutoTokenizer")
        borrows_pad_token = not kinds[1:] and tokenizer.pad_token is None and tokenizer.eos_token is not None
        if borrows_pad_token:
            code.add("preprocess.pad_token = preprocess.eos_token")
        can_pad = borrows_pad_token or tokenizer.pad_token is not None
        is_pair = not kinds[1:] and _reads_pairs(folder)  # a question about an image has no passage
        arguments += _text_arguments(folder, inputs["input_ids"], str(marker), can_pad, is_pair)
    if "image" in kinds:
        code.add(image(mode="L" if folder.config.get("num_channels") == 1 else "RGB"), _PILLOW)
        arguments.append("images=[image]")
    if "audio" in kinds:
        rate = int(preprocessor.load("AutoFeatureExtractor").sampling_rate)
        # `input_values` is a waveform with up to two channels, or in some models a spectrogram.
        values = shapes.get("input_values", ())
        length = values[-1] if values and math.prod(values[1:-1]) <= 2 else 3 * rate
        code.add(f"audio = np.zeros({length}, np.float32)  # or your own mono recording", _NUMPY)
        arguments += ["audio=audio" if kinds[1:] else "audio", f"sampling_rate={rate}"]
    code.add(f'inputs = preprocess({", ".join(arguments)}, return_tensors="np")')


def _text_arguments(
    folder: ModelFolder, tokens: onnx.TypeProto.Tensor, marker: str, can_pad: bool, is_pair: bool
) -> list[str]:
    """An example text, and the tokenizer's options. Both follow sentence-transformers' settings, if any."""
    fixed = tokens.shape.dim[-1].dim_value if tokens.shape.dim else 0
    stage = folder.settings(str(folder.parts[0].relative_to(folder.path) / "sentence_bert_config.json"))
    limit = fixed or stage.get("max_seq_length")
    options = ['padding="max_length"' if fixed else "padding=True"] if can_pad else []
    options += ["truncation=True", *([f"max_length={limit}"] if limit and isinstance(limit, int) else [])]
    texts = {"text": "Your text"}
    if fixed and not can_pad:
        texts = {"text": Medium("text", "").texts()[0]}  # the text that fixed the length
    elif is_pair:
        texts = {"text": "Your question", "text_pair": "Your passage"}
    texts["text"] = marker + _default_prompt(folder) + texts["text"]
    form = "{}=[text.lower() for text in {}]" if stage.get("do_lower_case") else "{}={}"
    return [*(form.format(name, literal([text])) for name, text in texts.items()), *options]


def _default_prompt(folder: ModelFolder) -> str:
    settings = folder.settings("config_sentence_transformers.json")
    return (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""


def _reads_pairs(folder: ModelFolder) -> bool:
    """Whether the model answers a question from a passage, or is a cross-encoder, which scores two texts."""
    kinds = folder.config.get("architectures") or ()
    return (
        any(str(kind).endswith("ForQuestionAnswering") for kind in kinds)
        or bool(folder.config.keys() & {"sbert_ce_default_activation_function", "sentence_transformers"})
        or folder.settings("config_sentence_transformers.json").get("model_type") == "CrossEncoder"
    )


def _feed(code: _Code, name: str, kind: onnx.TypeProto.Tensor, made: Feeds, sample: Feeds) -> str:
    """The Python expression for one input of the model. `made` holds the preprocessor's arrays."""
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
    if name in made:
        return f"inputs[{literal(name)}]" + ("" if made[name].dtype == dtype else f'.astype("{dtype}")')
    code.imports.append(_NUMPY)
    if name == "position_ids" and "attention_mask" in made:  # padding on the left must not shift the tokens
        return f'np.maximum(inputs["attention_mask"].cumsum(1, "{dtype}") - 1, 0)'
    if name == "position_ids" and "input_ids" in made:
        return f'np.indices(inputs["input_ids"].shape, "{dtype}")[1]'
    like = {"attention_mask": "ones", "token_type_ids": "zeros"}
    if name in like and "input_ids" in made:
        return f'np.{like[name]}_like(inputs["input_ids"], "{dtype}")'
    given = sample.get(name)
    shape = [axis.dim_value or 1 for axis in kind.shape.dim] if given is None else [*given.shape]
    lengths = [str(length) for length in shape]
    if made and len(shape) > 1:
        lengths[0] = f"len(inputs[{literal(next(iter(made)))}])"  # the batch size
    size = f"[{', '.join(lengths)}]"
    if name == "decoder_input_ids" and given is not None and given.size:
        return f'np.full({size}, {given.flat[0]}, "{dtype}")  # the start token'
    return f'np.{"ones" if "mask" in name else "zeros"}({size}, "{dtype}")'
