"""The changes that are worth trying on a module, each with the line of code that makes it."""

import keyword
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from layerlag.diagnose.advice.modules.trials import Idea
from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.engines.torch.recomputed import PRUNING, recomputed_weights, removal
from layerlag.diagnose.model.values import Feeds

_SLOW_TYPES = ("float16", "bfloat16", "float64")
_FORMATS = {4: "channels_last", 5: "channels_last_3d"}
_LEAST_SPATIAL_SHARE = 0.25
# Most convolutions gain a little in channels_last, which is no fault of the model's.
_LEAST_FORMAT_GAIN = 1.25


@dataclass(frozen=True, kw_only=True)
class ModuleChange(Idea):
    statement: str  # on `module`
    conversions: Mapping[str, str] = field(default_factory=dict)  # a method call for some of the inputs


def changes_for(module: Any, feeds: Feeds, spatial_share: float) -> Iterator[ModuleChange]:
    """`spatial_share` is that of its time in the operators that have a kernel for channels_last."""
    yield from _to_float32(module, feeds)
    yield from _to_plain_weights(module)
    if spatial_share >= _LEAST_SPATIAL_SHARE:
        yield from _to_channels_last(module, feeds)


def _to_float32(module: Any, feeds: Feeds) -> Iterator[ModuleChange]:
    slow = [item for item in (*module.parameters(), *module.buffers()) if _type(item) in _SLOW_TYPES]
    inputs = {name: value for name, value in feeds.items() if _type(value) in _SLOW_TYPES}
    if not slow and not inputs:
        return
    dtype = _type(max([*slow, *inputs.values()], key=lambda item: item.nbytes))
    cost = "It keeps fewer digits." if dtype == "float64" else "The weights then take twice the memory."
    conversions = dict.fromkeys(inputs, "float()")
    yield ModuleChange(
        kind="runtime",
        code="slow-dtype",
        headline=f"{dtype} is slower than float32 in torch on this CPU",
        observation=f"The module computes in {dtype}.",
        change="converting the module to float32",
        fix=f"Call module.float(){', and give it float32 inputs' * bool(inputs)}. {cost}",
        command=_line("module.float()", conversions),
        statement="module.float()",
        conversions=conversions,
        added_bytes=4 * sum(item.numel() for item in slow),
        is_fault=True,
    )


def _to_plain_weights(module: Any) -> Iterator[ModuleChange]:
    if not (weights := list(recomputed_weights(module))):
        return
    kinds = list(dict.fromkeys(weight.kind for weight in weights))
    statement = "; ".join(
        removal(kind, sorted({weight.attribute for weight in weights if weight.kind is kind}))
        for kind in kinds
    )
    yield ModuleChange(
        kind="sparsity",
        code="pruning-mask",
        headline="Pruning masks are applied again at every call"
        if PRUNING in kinds
        else "Parametrized weights are worked out again at every call",
        observation=f"Every call works out {counted(len(weights), 'weight')} again, "
        f"for {' or '.join(kind.name for kind in kinds)}.",
        change="working its weights out once",
        fix=f"Once training is over, make them plain weights with {' and '.join(k.remover for k in kinds)}.",
        command=statement,
        statement=statement,
        added_bytes=sum(weight.bytes for weight in weights),
        is_fault=True,
    )


def _to_channels_last(module: Any, feeds: Feeds) -> Iterator[ModuleChange]:
    stored = [*module.parameters(), *module.buffers()]
    ranks = [item.ndim for item in (*stored, *feeds.values()) if item.ndim in _FORMATS]
    if not ranks:
        return
    layout = _FORMATS[rank := max(ranks)]
    call = f"to(memory_format=torch.{layout})"
    weights = [item for item in stored if item.ndim == rank]
    inputs = [name for name, value in feeds.items() if value.ndim == rank and "float" in _type(value)]
    conversions = dict.fromkeys(inputs, call)
    statement = f"module.{call}"
    yield ModuleChange(
        kind="layout",
        code="memory-format",
        headline=f"Its layers are faster in the {layout} memory format",
        observation=f"Its convolutions or pooling have other kernels for the {layout} memory format.",
        change=f"converting the module to {layout}",
        fix=f"Convert the module{' and its inputs' * bool(inputs)} to torch.{layout}. Shapes stay the same.",
        command=_line(statement, conversions),
        statement=statement,
        conversions=conversions,
        added_bytes=sum(item.nbytes for item in weights),
        least=_LEAST_FORMAT_GAIN,
    )


def _line(statement: str, conversions: Mapping[str, str]) -> str:
    """Inputs go by the names of `forward`'s arguments. `state.0` is a tensor inside the argument `state`."""
    parts = [statement]
    for name, call in conversions.items():
        root, nested, _ = name.partition(".")
        variable = root if root.isidentifier() and not keyword.iskeyword(root) else f"inputs[{root!r}]"
        each = f"lambda t: t.{call} if t.is_floating_point() else t"
        whole = f"torch.utils._pytree.tree_map_only(torch.Tensor, {each}, {variable})"
        parts.append(f"{variable} = {whole if nested else f'{variable}.{call}'}")
    return "; ".join(dict.fromkeys(parts))


def _type(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")
