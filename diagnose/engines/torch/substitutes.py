"""Torch functions that the ONNX exporter lacks or exports poorly, rewritten with other torch functions."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional

from layerlag.diagnose.engines.torch.conversions import untraced
from layerlag.diagnose.engines.torch.layers import FunctionCalls


@contextmanager
def substitutions(for_deployment: bool) -> Iterator[None]:
    """Makes the substitutions in the block.

    Some are made only `for_deployment`, since a graph for analysis must match the user's own export.
    """
    table = _MISSING | (_FOR_DEPLOYMENT if for_deployment else {})
    with ExitStack() as stack:
        stack.enter_context(FunctionCalls(lambda call, args, kwargs: table.get(call, call)(*args, **kwargs)))
        if for_deployment and "transformers.modeling_utils" in sys.modules:
            from transformers import AttentionInterface, AttentionMaskInterface

            wrappers = (AttentionInterface(), _transformers_attention), (AttentionMaskInterface(), _full_mask)
            for registry, wrapper in wrappers:
                stack.callback(registry.register, "sdpa", original := registry["sdpa"])
                registry.register("sdpa", partial(wrapper, original))
            # transformers caches position embeddings by their size, which would fix that size in the trace.
            # It bypasses the cache when this function returns True.
            stack.enter_context(patch("transformers.pytorch_utils.is_torchdynamo_compiling", lambda: True))
        yield


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`scaled_dot_product_attention`, in a form that passes over the scores as few times as possible.

    Torch returns zeros for a query whose keys are all masked. For that, its exporter tests every score for
    NaN. Here such a query gets a finite mask, so no NaN arises, and its row of the result is zeroed.
    """
    if enable_gqa:
        key, value = (_repeat_heads(x, query.size(-3) // x.size(-3)) for x in (key, value))
    if is_causal:
        attn_mask = torch.arange(query.size(-2))[:, None] >= torch.arange(key.size(-2))
    # onnxruntime fuses a constant scale into the product.
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)
    has_keys = None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        has_keys = None if is_causal else attn_mask.any(-1, keepdim=True).to(scores.dtype)
        attn_mask = (~attn_mask).to(scores.dtype) * torch.finfo(scores.dtype).min
    elif attn_mask is not None:
        is_open = attn_mask.amax(-1, keepdim=True) != -torch.inf
        attn_mask, has_keys = attn_mask.masked_fill(~is_open, 0.0), is_open.to(scores.dtype)
    weights = (scores if attn_mask is None else scores + attn_mask).softmax(-1)
    result = (functional.dropout(weights, dropout_p) if dropout_p else weights) @ value
    return result if has_keys is None else result * has_keys


def _transformers_attention(
    original: Any, layer: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
) -> Any:
    """transformers' `sdpa` attention, without its shortcuts for one query, which a trace can't follow."""
    if options.get("position_bias") is not None:
        return original(layer, query, key, value, attention_mask, **options)
    if (repeats := getattr(layer, "num_key_value_groups", 1)) > 1:
        key, value = _repeat_heads(key, repeats), _repeat_heads(value, repeats)
    stated = options.get("is_causal")
    if attention_mask is None and (getattr(layer, "is_causal", True) if stated is None else stated):
        positions = torch.arange(key.size(2))
        attention_mask = positions[-query.size(2) :, None] >= positions  # cached keys come before the queries
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    result = _attention(query, key, value, attention_mask, dropout, scale=scale)
    return result.transpose(1, 2).contiguous(), None


def _full_mask(original: Any, *args: Any, **options: Any) -> Any:
    """transformers' `sdpa` mask. The original omits a causal mask at some lengths; this never does."""
    return original(*args, **{**options, "allow_is_causal_skip": False})


def _repeat_heads(x: Any, repeats: int) -> Any:
    return x.unsqueeze(-3).expand(*[-1] * (x.dim() - 2), repeats, -1, -1).flatten(-4, -3)


def _rms_norm(x: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    axes = tuple(range(-len(normalized_shape), 0))
    epsilon = torch.finfo(x.dtype).eps if eps is None else eps
    normalised = x * torch.rsqrt((x * x).mean(axes, keepdim=True) + epsilon)
    return normalised if weight is None else normalised * weight


def _adaptive_pool(original: Any, rank: int, reduce: Any, x: Any, output_size: Any, **options: Any) -> Any:
    """The exporter needs windows of one size, so uneven windows are pooled one by one along each axis."""
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    if options.get("return_indices") or all(size == 1 for size in sizes):
        return original(x, output_size, **options)
    lengths = [int(length) for length in x.shape[-rank:]]
    if all(size and not n % size for n, size in zip(lengths, sizes, strict=True)):
        return original(x, output_size, **options)
    for axis, length, size in zip(range(x.dim() - rank, x.dim()), lengths, sizes, strict=True):
        count = int(size or length)
        bounds = ((index * length // count, -(-(index + 1) * length // count)) for index in range(count))
        x = torch.cat([reduce(x.narrow(axis, low, high - low), axis, True) for low, high in bounds], axis)
    return x


def _interpolate(
    x: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Any:
    """Nearest-neighbour resizing, with the source indices computed exactly as torch computes them.

    ONNX's Resize divides by the scale where torch multiplies by its inverse. From 360 rows to 12, it takes
    row 299 where torch takes row 300. Resize is kept where the two agree, since engines and rewrites know it.
    """
    axes, asked = range(2, x.dim()), scale_factor if size is None else size
    targets = dict(zip(axes, asked if isinstance(asked, Sequence) else [asked] * len(axes), strict=True))
    uses_factor = size is None and not options.get("recompute_scale_factor")
    if size is None:
        agrees = uses_factor and all(map(_resize_agrees_at, targets.values()))
    else:
        # A feature pyramid resizes n rows to the traced length of the level above, which is 2n or 2n ± 1.
        with untraced():
            agrees = all(torch.is_tensor(n) and int(n) == 2 * x.size(axis) for axis, n in targets.items())
    if mode != "nearest" or agrees:
        return functional.interpolate(x, size, scale_factor, mode, **options)
    for axis, target in reversed(targets.items()):
        before = x.size(axis)
        length = _scaled_length(before, target) if size is None else target
        step = 1 / target if uses_factor else before.float() / length
        rows = torch.minimum((torch.arange(length, dtype=torch.float32) * step).long(), before - 1)
        if axis == axes[-1]:  # onnxruntime's Gather is over ten times slower along the last axis
            x = x.transpose(axis - 1, axis).index_select(axis - 1, rows).transpose(axis - 1, axis)
        else:
            x = x.index_select(axis, rows)
    return x


def _scaled_length(length: Any, factor: Any) -> Any:
    """Multiplies in float64, as torch does. The operands have an axis, since the exporter narrows scalars."""
    return (length.reshape(1).double() * torch.as_tensor(factor, dtype=torch.float64).reshape(1)).long()[0]


def _resize_agrees_at(factor: Any) -> bool:
    """Whether ONNX's Resize by this factor gives torch's output lengths and source indices."""
    if torch.is_tensor(factor):
        return False
    n, rounded = np.arange(1 << 14, dtype=np.float32), np.float32(factor)
    in_onnx, in_torch = (n * rounded, n / rounded), (n.astype(float) * factor, n * np.float32(1 / factor))
    return np.array_equal(np.floor(in_onnx), np.floor(in_torch))


_FOR_DEPLOYMENT: dict[Any, Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.interpolate: _interpolate,
}
# Common torch functions that the exporter lacks, each rewritten with functions that it has.
_MISSING: dict[Any, Callable[..., Any]] = {
    functional.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    torch.Tensor.data.__get__: torch.Tensor.detach,  # the tracer would record `data` as a constant
    torch.Tensor.mT.__get__: lambda x: x.transpose(-1, -2),
    **{
        (pool := getattr(functional, f"adaptive_{kind}_pool{rank}d")): partial(
            _adaptive_pool, pool, rank, reduce
        )
        for kind, reduce in (("avg", torch.mean), ("max", torch.amax))
        for rank in (1, 2, 3)
    },
}
