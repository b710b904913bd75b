"""Makes the inputs that an exported transformer needs beside those that its folder's preprocessor gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerlag.diagnose.formats.hub import ModelFolder
from layerlag.diagnose.model.values import Feeds, InputSpec

FIRST_TOKEN_NOTE = "The decoder ran on its first token only."
_ENCODER_POSITIONS = 64
_ENCODER_NOTE = "Random values stand in for the encoder's output. For real ones, add --input FILE.npz."


def with_implied_inputs(
    folder: ModelFolder, specs: Sequence[InputSpec], feeds: Feeds
) -> tuple[Feeds, list[str]]:
    """Returns all the inputs, given the preprocessor's `feeds`, and notes on the values that were made up."""
    names, encoded = {spec.name for spec in specs}, _encoder_results(folder, specs, feeds)
    implied, notes = {**_beside_tokens(specs, feeds), **encoded}, [_ENCODER_NOTE] * bool(encoded)
    if "decoder_input_ids" in names:
        config = folder.config
        settings = folder.settings("generation_config.json"), config, config.get("decoder") or {}
        implied["decoder_input_ids"] = tokens = start_tokens(settings, feeds)
        implied["decoder_attention_mask"] = np.ones_like(tokens)
        notes.append(FIRST_TOKEN_NOTE)
    return {name: value for name, value in {**implied, **feeds}.items() if name in names}, notes


def start_tokens(settings: Sequence[Mapping[str, Any]], feeds: Feeds) -> np.ndarray:
    """The first token of an encoder-decoder's decoder, for each item in the batch of `feeds`."""
    keys = "decoder_start_token_id", "bos_token_id", "pad_token_id"
    tokens = (each.get(key) for key in keys for each in settings)
    first = next((token for token in tokens if isinstance(token, int)), 0)
    return np.full((len(next(iter(feeds.values()))), 1), first, np.int64)


def _beside_tokens(specs: Sequence[InputSpec], feeds: Feeds) -> Feeds:
    """The inputs that an exported language model needs beside its tokens, with an empty key-value cache."""
    if (tokens := feeds.get("input_ids")) is None:
        return {}
    mask = feeds.get("attention_mask", np.ones_like(tokens))
    caches = {
        spec.name: np.zeros([len(tokens), *(length or 0 for length in spec.shape[1:])], spec.dtype)
        for spec in specs
        if spec.name.startswith("past_key_values.") and spec.shape
    }
    return {
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(tokens),
        "position_ids": np.maximum(mask.cumsum(axis=-1) - 1, 0),
        "use_cache_branch": np.zeros(1, bool),
        **caches,
    }


def _encoder_results(folder: ModelFolder, specs: Sequence[InputSpec], feeds: Feeds) -> Feeds:
    """Random values for what the exported decoder of an encoder-decoder gets from its encoder.

    That is the encoder's output or, in a decoder for the later steps, the keys and values made from it.
    """
    wanted = [spec for spec in specs if spec.name == "encoder_hidden_states"] or [
        spec for spec in specs if spec.name.startswith("past_key_values.") and ".encoder." in spec.name
    ]
    if not (wanted and "input_ids" in feeds and all(spec.shape for spec in wanted)):
        return {}
    positions = folder.config.get("max_source_positions") or _ENCODER_POSITIONS  # Whisper's is always 1,500
    batch, random, results = len(feeds["input_ids"]), np.random.default_rng(0), {}
    for spec in wanted:
        shape = [batch, *(length or positions for length in (spec.shape or ())[1:])]
        results[spec.name] = random.standard_normal(shape).astype(spec.dtype)
    return {**results, "encoder_attention_mask": np.ones((batch, shape[-2]), np.int64)}
