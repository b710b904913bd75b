"""Calls a folder's model with the inputs and outputs that ONNX loaders, such as optimum, ask for."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.engines.torch.arguments import Arguments, keyword_names, named_arguments
from layerlag.diagnose.engines.torch.pretrained import Pipeline, generates
from layerlag.diagnose.engines.torch.snapshot import borrow
from layerlag.diagnose.formats.hub import ModelFolder
from layerlag.diagnose.inputs import Samples
from layerlag.diagnose.inputs.media import KINDS, Preprocessor
from layerlag.diagnose.model.values import Feeds

# Filling one of these inputs with its value here has the same effect as leaving the input out.
_NEUTRAL = {"attention_mask": 1, "token_type_ids": 0}
_TOKEN_INPUTS = {"input_ids", *_NEUTRAL}


def for_loaders(module: Any, folder: ModelFolder, samples: Samples) -> tuple[Arguments, Samples]:
    """Returns how to call the module, and the samples with the loaders' input names."""
    if folder.library == "timm":
        feeds = [dict(zip(["pixel_values"], each.feeds.values(), strict=False)) for each in samples.samples]
        call: type[Arguments] = _TimmCall
    else:
        feeds = [_with_tokenizer_inputs(each.feeds, module, folder) for each in samples.samples]
        if _needs_positions(module, feeds[0]):
            feeds = [{**each, "position_ids": np.indices(each["input_ids"].shape)[-1]} for each in feeds]
        # The main inputs go first, since the first input with an axis decides which lengths are tried for it.
        feeds = [dict(sorted(each.items(), key=lambda item: item[0] not in KINDS)) for each in feeds]
        call = _PipelineCall if isinstance(module, Pipeline) and module.transformer else Arguments
    renamed = [replace(each, feeds=new) for each, new in zip(samples.samples, feeds, strict=True)]
    return call((), named_arguments([], [*feeds[0]]).kwargs), replace(samples, samples=renamed)


def _with_tokenizer_inputs(feeds: Feeds, module: Any, folder: ModelFolder) -> dict[str, np.ndarray]:
    """Adds the mask and token types if needed. An export with no mask would attend to padding."""
    if (tokens := feeds.get("input_ids")) is None:
        return dict(feeds)
    missing = [name for name in _NEUTRAL if name in keyword_names(module) and name not in feeds]
    if "token_type_ids" in missing and not Preprocessor(folder).makes_token_types():
        missing.remove("token_type_ids")
    added = {name: np.full(tokens.shape, _NEUTRAL[name], np.int64) for name in missing}
    return {**feeds, "input_ids": tokens.astype(np.int64), **added}


def _needs_positions(module: Any, feeds: Feeds) -> bool:
    """Whether the module is a language model whose outputs depend on absolute positions, as GPT-2's do.

    To generate from a batch that is padded on the left, a loader must then number each prompt's tokens from
    zero through `position_ids`. Rotary embeddings depend only on distances, so they need no such input.
    """
    is_language_model = generates(module) and not module.config.is_encoder_decoder
    if not (is_language_model and "position_ids" in keyword_names(module) and feeds.keys() <= _TOKEN_INPUTS):
        return False
    tokens = torch.tensor(feeds["input_ids"][:1, :2])
    positions = torch.arange(tokens.shape[1])[None]
    with suppress(Exception), borrow(module, frozen=True):  # a model may take positions in another shape
        default, numbered, shifted = (
            module(input_ids=tokens, position_ids=given)[0] for given in (None, positions, positions + 1)
        )
        return torch.equal(default, numbered) and bool((shifted - default).norm() > 1e-3 * default.norm())
    return False


@dataclass(frozen=True)
class _TimmCall(Arguments):
    def __call__(self, module: Any, tensors: Mapping[str, Any]) -> Any:
        return {"logits": module(tensors["pixel_values"])}


@dataclass(frozen=True)
class _PipelineCall(Arguments):
    """Returns the transformer's own output, and then the results of the later stages, such as pooling.

    sentence-transformers' ONNX backend reads only the first, and runs the later stages itself.
    """

    def __call__(self, module: Any, tensors: Mapping[str, Any]) -> Any:
        stage, own = module.pipeline[0], {}
        name = stage.modality_config.get("text", {}).get("method_output_name")

        def keep(_stage: Any, _arguments: Any, features: Mapping[str, Any]) -> None:
            if isinstance(name, str):
                own[name] = features[stage.module_output_name]

        with stage.register_forward_hook(keep):
            results = module(**tensors)
        return own | {key: value for key, value in results.items() if value is not own.get(name)}
