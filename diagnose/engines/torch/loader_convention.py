"""Calls a folder's model with the inputs and outputs that ONNX loaders, such as optimum, ask for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from layerlag.diagnose.engines.torch.arguments import Arguments, keyword_names, named_arguments
from layerlag.diagnose.engines.torch.pretrained import Pipeline
from layerlag.diagnose.formats.hub import ModelFolder
from layerlag.diagnose.inputs import Samples
from layerlag.diagnose.inputs.media import Preprocessor
from layerlag.diagnose.model.values import Feeds

# Filling one of these inputs with its value here has the same effect as leaving the input out.
_NEUTRAL = {"attention_mask": 1, "token_type_ids": 0}


def for_loaders(module: Any, folder: ModelFolder, samples: Samples) -> tuple[Arguments, Samples]:
    """Returns how to call the module, and the samples with the loaders' input names."""
    if folder.library == "timm":
        feeds = [dict(zip(["pixel_values"], each.feeds.values(), strict=False)) for each in samples.samples]
        call: type[Arguments] = _TimmCall
    else:
        feeds = [_with_tokenizer_inputs(each.feeds, module, folder) for each in samples.samples]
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
