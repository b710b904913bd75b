"""Builds the model of a Hugging Face or timm folder with the library that wrote it, and makes its inputs.

The inputs come from texts, pictures and recordings, or from the user's arrays.
"""

import difflib
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.base.libraries import import_optional
from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.module_opening import ModuleRequest
from layerlag.diagnose.engines.torch.arguments import (
    Arguments,
    argument_names,
    float_dtype,
    keyword_names,
    module_samples,
    named_arguments,
)
from layerlag.diagnose.engines.torch.snapshot import borrow
from layerlag.diagnose.engines.torch.tensors import is_dense
from layerlag.diagnose.engines.torch.weights_file import aliases_of
from layerlag.diagnose.formats.hub import ModelFolder, check_needs_no_code
from layerlag.diagnose.inputs import ImageOptions, Samples
from layerlag.diagnose.inputs.implied import FIRST_TOKEN_NOTE, start_tokens
from layerlag.diagnose.inputs.media import (
    KINDS,
    LOCAL,
    Kind,
    Medium,
    Preprocessor,
    library_errors,
    media_among,
    mixed_kinds,
)
from layerlag.diagnose.model.checkpoint import Tensor
from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.arrays import as_array

_DTYPES = ("float32", "bfloat16", "float16", "float64")
# Loading must run no foreign code. Hub kernels are downloaded code, and a pickle can hold any code.
_NO_CODE = {"use_kernels": False, "weights_only": True}
# A value below this is tiny. It is the highest threshold that `layerlag clean` tries without --threshold.
SMALL = 1e-8

_DEFAULT_TOKENS, _DEFAULT_AUDIO_SAMPLES = 16, 48_000


@dataclass(frozen=True)
class Pretrained:
    folder: ModelFolder
    module: Any
    precision: str  # such as "float32, as stored"
    # The file's names for each of the module's tensors.
    keys: Mapping[str, list[str]]
    # The module's names for the tensors that the files lack, which the library filled in by itself.
    missing: list[str]


def load_pretrained(folder: ModelFolder, widen: bool = False) -> Pretrained:
    """With `widen`, 16-bit weights are loaded as float32, which changes no value."""
    announce(f"Loading {folder.name}")
    try:
        tensors = folder.tensors()
    except LayerlagError as error:
        if "weights_only" not in str(error):
            raise
        raise LayerlagError(f"{error} Then name the function that builds its model with --module.") from None
    sizes = Counter({name: sum(t.size for t in tensors.values() if t.dtype.name == name) for name in _DTYPES})
    dtype = sizes.most_common(1)[0][0]
    ran = "float32" if widen and dtype.endswith("16") else dtype
    load = {
        "transformers": _load_transformers,
        "sentence-transformers": _load_sentence_transformers,
        "timm": _load_timm,
    }[folder.library]
    step = "Check that it is complete, or build its model with --module"
    with flush_mode(Flush.OFF), torch.random.fork_rng([]), torch.inference_mode(False):
        with library_errors(folder, f"does not load in {folder.library}", step):
            module, missing = load(folder, getattr(torch, ran))
        keys = file_keys(module, tensors, missing or ())
    if missing is None:
        missing = [name for name, _ in module.named_parameters() if not keys.get(name)]
    precision = f"{ran}, as stored" if ran == dtype else f"{ran}, widened from {dtype}"
    return Pretrained(folder, module.eval(), precision, keys, sorted(missing))


def _load_transformers(folder: ModelFolder, dtype: Any) -> tuple[Any, list[str] | None]:
    transformers = import_optional("transformers", "transformers", "hf")
    check_needs_no_code(folder, dir(transformers))
    if (folder.path / "adapter_config.json").exists():
        raise LayerlagError(
            f"{folder.name} holds a PEFT adapter. Merge it (merge_and_unload) and save that, or use --module."
        )
    config = transformers.AutoConfig.from_pretrained(folder.path.absolute(), **LOCAL)
    classes = (getattr(transformers, name, None) for name in config.architectures or ())
    models = (
        item for item in classes if isinstance(item, type) and issubclass(item, transformers.PreTrainedModel)
    )
    return _from_pretrained(next(models, transformers.AutoModel), folder, config, dtype)


def _from_pretrained(kind: Any, folder: ModelFolder, config: Any, dtype: Any) -> tuple[Any, list[str]]:
    """Returns the module, and the names of the tensors that its files lack."""
    path = os.fspath(folder.parts[0].absolute())
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True, **LOCAL, **_NO_CODE}
    module, report = kind.from_pretrained(path, config=config, dtype=dtype, variant=folder.variant, **options)
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise LayerlagError(
            f"{folder.name} has {name} in the shape {list(stored)}, and its config.json asks for "
            f"{list(wanted)}. Give the config that was saved with these weights."
        )
    return module, list(report["missing_keys"])


def _load_sentence_transformers(folder: ModelFolder, dtype: Any) -> tuple[Any, list[str] | None]:
    transformers = import_optional("transformers", "transformers", "hf")
    check_needs_no_code(folder, dir(transformers))
    library = import_optional("sentence_transformers", "sentence-transformers", "hf")
    settings = folder.settings("config_sentence_transformers.json")
    kind = getattr(library, settings.get("model_type", "SentenceTransformer"))
    options = {"dtype": dtype, "variant": folder.variant, **_NO_CODE}
    model = kind(os.fspath(folder.path.absolute()), device="cpu", model_kwargs=options, **LOCAL)
    pipeline = Pipeline(model, [entry["path"] for entry in folder.modules])
    if (inner := pipeline.transformer) is None:
        return pipeline, []
    # This library doesn't say which weights were missing, so load the transformer again to find out. That
    # costs little, since the files are memory-mapped.
    return pipeline, _from_pretrained(type(inner), folder, inner.config, dtype)[1]


def _load_timm(folder: ModelFolder, dtype: Any) -> tuple[Any, list[str] | None]:
    timm = import_optional("timm", "timm", "hf")
    module = timm.create_model(f"local-dir:{folder.path.absolute()}", pretrained=True)
    return module.to(dtype), None


def file_keys(
    module: Any, stored: Mapping[str, Tensor], missing: Collection[str], threshold: float = SMALL
) -> dict[str, list[str]]:
    """The keys in the files that hold each of the module's tensors.

    A library may rename, split or join tensors as it loads them. So a tensor is matched by its name, or else
    by its content, or else by its values below `threshold`, which are the ones that cleaning zeroes.
    """
    state, aliases = module.state_dict(), aliases_of(module)
    values = {
        name: as_array(state[name]) for name in aliases if name not in missing and is_dense(state[name])
    }
    keys = {
        name: [key for key in aliases[name] if key in stored and stored[key].shape == value.shape]
        for name, value in values.items()
    }
    left = stored.keys() - {key for found in keys.values() for key in found}
    if not (unmatched := [name for name in keys if not keys[name]]):
        return keys
    by_content = defaultdict(list)
    for key in sorted(left):
        by_content[_fingerprint(stored[key].load())].append(key)
    for name in unmatched:
        same = by_content[_fingerprint(values[name])]
        for alias in aliases[name][: len(same)]:
            keys[name].append(max(same, key=partial(_name_similarity, alias)))
            same.remove(keys[name][-1])
    small = {
        key: _small_values(stored[key].load(), threshold) for same in by_content.values() for key in same
    }
    for name in unmatched:
        if not keys[name] and (own := _small_values(values[name], threshold)).size:
            related = [
                key for key, theirs in small.items() if theirs.size and _one_contains_other(own, theirs)
            ]
            keys[name] = [key for key in related if _numbers(key)[:1] == _numbers(name)[:1]] or related
    return keys


def _fingerprint(values: np.ndarray) -> tuple[tuple[int, ...], int]:
    """The shape and a checksum in float32, since a library may widen a tensor's type as it loads."""
    return values.shape, zlib.crc32(np.ascontiguousarray(values, np.float32).reshape(-1).data)


def _name_similarity(name: str, key: str) -> tuple[bool, float]:
    return _numbers(name) == _numbers(key), difflib.SequenceMatcher(None, name, key).ratio()


def _numbers(name: str) -> list[str]:
    return re.findall(r"\d+", name)


def _small_values(values: np.ndarray, threshold: float) -> np.ndarray:
    if not floatbits.is_float(values.dtype):
        return np.empty(0)
    return np.unique(values[floatbits.nonzero_below(values, threshold)].astype(np.float64))


def _one_contains_other(a: np.ndarray, b: np.ndarray) -> bool:
    return np.intersect1d(a, b, assume_unique=True).size == min(a.size, b.size)


class Pipeline(torch.nn.Module):  # type: ignore[misc]
    """A sentence-transformers pipeline as one module, with its layers named as in the folder's files."""

    def __init__(self, model: Any, folders: Sequence[str]) -> None:
        super().__init__()
        first, *others = model.eval().children()
        transformer = getattr(first, "auto_model", None)
        # `__setattr__` would register these as children, which would give every layer a second name.
        self.__dict__.update(pipeline=model, transformer=transformer, settings={})
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            getattr(self, table).update(getattr(first if transformer is None else transformer, table))
        for index, (name, part) in enumerate(zip(folders[1:], others, strict=True), 1):
            self.add_module(name.replace(".", "_") or str(index), part)

    def forward(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None, **more: Any
    ) -> Any:
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        features = {name: value for name, value in {**given, **more}.items() if value is not None}
        made = self.pipeline({**self.settings, **features})
        return {
            name: value for name, value in made.items() if name not in features and torch.is_tensor(value)
        }


@dataclass
class PipelinePreprocessor(Preprocessor):
    """Tokenizes with the pipeline's own length limit, lowercasing and default prompt."""

    module: Any = None

    def encode(self, row: Mapping[Kind, Medium]) -> Mapping[str, Any]:
        model, texts = self.module.pipeline, row["text"].texts()
        features = model.preprocess(texts, prompt=model.prompts.get(model.default_prompt_name))
        self.module.settings.update({name: x for name, x in features.items() if not torch.is_tensor(x)})
        if features["input_ids"].shape[-1] == (limit := model.max_seq_length):
            self.notes.append(f"A text was cut to the {limit:,} tokens that the model takes.")
        return features


def folder_samples(module: Any, folder: ModelFolder, request: ModuleRequest) -> tuple[Arguments, Samples]:
    """Returns how to call the module, and the arrays to call it with."""
    inputs, shape, image, generate = request.inputs, request.shape, request.image, request.generate
    if generate and not generates(module):
        raise LayerlagError(
            f"--generate needs a model that generates, and {folder.name} holds a {type(module).__name__}. "
            "Leave it out."
        )
    config = getattr(module, "config", None)
    is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
    has_decoder = is_encoder_decoder and "decoder_input_ids" in keyword_names(module)
    preprocessor = Preprocessor(folder, pads_left=bool(generate and not has_decoder))
    if isinstance(module, Pipeline):
        preprocessor = PipelinePreprocessor(folder, module=module)
    main = getattr(module, "main_input_name", argument_names(module)[0])
    needed, taken = _media_kinds(module, folder, main)
    media, others = media_among(inputs, request.text, preprocessor.notes)
    has_raw_inputs = others or shape or image != ImageOptions()
    only_images = all(item.kind == "image" for item in media)
    if has_raw_inputs and not only_images:
        raise mixed_kinds(others)
    lacks_preprocessor = only_images and not (needed and all(map(preprocessor.has, needed)))
    if has_raw_inputs or lacks_preprocessor:
        shape = shape or (None if others else _usual_shape(config, main))
        call, samples = module_samples(module, inputs, shape, image, main)
        if samples.synthetic and (size := getattr(config, "vocab_size", None)) and main == "input_ids":
            samples.samples[0].feeds[main] %= size
        if lacks_preprocessor and not has_raw_inputs:
            note = "The folder has no tokenizer or preprocessor, so none was applied."
            samples = replace(samples, notes=[note, *samples.notes])
    else:
        samples = _fit_to_module(preprocessor.samples(media, needed, taken), module, folder, main)
        call = None
    names = list(samples.samples[0].feeds)
    if generate:
        _check_enough_positions(config, samples, generate, has_decoder)
        return Generation((), named_arguments([], names).kwargs, generate), samples
    call = call or named_arguments([], names)
    has_decoder_input = {"decoder_input_ids", "decoder_inputs_embeds"} & {*names}
    if has_decoder and not has_decoder_input and (generates(module) or not _can_run(module, call, samples)):
        return named_arguments([], [*names, "decoder_input_ids"]), _with_first_token(samples, module)
    return call, samples


def _can_run(module: Any, call: Arguments, samples: Samples) -> bool:
    """Whether the call works as it is. Some models, such as BART's classifier, make their decoder's input."""
    with suppress(Exception), borrow(module, frozen=True):
        call(module, call.tensors(samples.samples[0].feeds, False))
        return True
    return False


def generates(module: Any) -> bool:
    return hasattr(module, "can_generate") and module.can_generate()


def _media_kinds(module: Any, folder: ModelFolder, main: str) -> tuple[list[Kind], list[Kind]]:
    """The kinds of media that the model needs, and all the kinds that it takes.

    A language model that also takes pictures needs only text.
    """
    if folder.library == "timm":
        return ["image"], ["image"]
    taken = list(dict.fromkeys(KINDS[name] for name in (main, *keyword_names(module)) if name in KINDS))
    return taken[:1] if generates(module) else taken, taken


def _fit_to_module(samples: Samples, module: Any, folder: ModelFolder, main: str) -> Samples:
    """Converts floats to the module's type, and drops arrays that it doesn't take, like token types."""
    known, dtype = set(keyword_names(module)), float_dtype(module)

    def fit(feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {
            main if folder.library == "timm" else name: x.astype(dtype) if floatbits.is_float(x.dtype) else x
            for name, x in feeds.items()
            if name in known or folder.library == "timm" or isinstance(module, Pipeline)
        }

    return replace(samples, samples=[replace(item, feeds=fit(item.feeds)) for item in samples.samples])


def _usual_shape(config: Any, main: str) -> tuple[int, ...] | None:
    """The main input's shape for a folder with no preprocessor, from the config if it gives one."""
    if main == "pixel_values":
        side = getattr(config, "image_size", 224)
        return 1, getattr(config, "num_channels", 3), *(side if isinstance(side, Sequence) else (side, side))
    has_mel_sizes = hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")
    if main == "input_features" and has_mel_sizes:
        return 1, config.num_mel_bins, 2 * config.max_source_positions
    return {"input_ids": (1, _DEFAULT_TOKENS), "input_values": (1, _DEFAULT_AUDIO_SAMPLES)}.get(main)


def _with_first_token(samples: Samples, module: Any) -> Samples:
    """Adds the decoder's start token to the inputs of an encoder-decoder."""
    config = module.config
    settings = getattr(module, "generation_config", None), config, getattr(config, "decoder", None)
    stated = [vars(each) for each in settings if each]
    started = [
        replace(item, feeds={**item.feeds, "decoder_input_ids": start_tokens(stated, item.feeds)})
        for item in samples.samples
    ]
    more = " To analyse more steps, give `diagnose` --generate N." if generates(module) else ""
    note = FIRST_TOKEN_NOTE + more
    return replace(samples, samples=started, notes=[*samples.notes, note])


def _check_enough_positions(config: Any, samples: Samples, steps: int, has_decoder: bool) -> None:
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    lengths = (item.feeds["input_ids"].shape[-1] for item in samples.samples if "input_ids" in item.feeds)
    prompt = 1 if has_decoder else max(lengths, default=1)
    if limit and 0 < limit < prompt + steps:
        raise LayerlagError(
            f"--generate {steps}: the model has {limit:,} positions, and the prompt takes {prompt:,}. "
            "Ask for fewer steps, or give a shorter text."
        )


@dataclass(frozen=True)
class Generation(Arguments):
    """For --generate: one run is the prompt and then `steps` cached steps, in the library's own loop.

    Decoding is greedy and never stops early, so that every run takes the same steps.
    """

    steps: int = 0
    is_one_call = False

    def __call__(self, module: Any, tensors: Mapping[str, Any]) -> Any:
        from transformers import GenerationMixin

        # Some models wrap this loop in passes of their own, as Whisper does to detect the language.
        loop = GenerationMixin.generate if module.config.is_encoder_decoder else type(module).generate
        result = loop(
            module,
            **tensors,
            max_new_tokens=self.steps + 1,
            min_new_tokens=self.steps + 1,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
            trust_remote_code=False,
        )
        return result.sequences, result.logits
