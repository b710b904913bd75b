"""The changes that may make a torch module faster. Each is made to a copy that shares unchanged weights."""

import copy
import keyword
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from layerlag.diagnose.base.wording import counted, listed, percent
from layerlag.diagnose.engines.protocol import CannotRun, Variant
from layerlag.diagnose.engines.torch.layers import Observer
from layerlag.diagnose.engines.torch.live import LiveModule, ModuleInstance, describe_error
from layerlag.diagnose.engines.torch.programs import Program
from layerlag.diagnose.engines.torch.snapshot import Snapshot, reachable_objects
from layerlag.diagnose.model.values import Feeds
from layerlag.probes.timing import cpu_clock

_FORMATS = {4: "channels_last", 5: "channels_last_3d"}
# The slow types, and how far a variant may move the outputs of a module that uses each, as a fraction of
# their largest value.
_SLOW_TYPES = {"float16": 2e-2, "bfloat16": 1e-1, "float64": 1e-4}
# Up to three source lines that call `contiguous()` are tried without it, if each takes 2% of a run or more.
_MOST_COPIES, _LEAST_COPY_SHARE = 3, 0.02
_TO_DENSE = (
    "[setattr(m, n, torch.nn.Parameter(t.to_dense(), t.requires_grad) if n in m._parameters "
    "else t.to_dense()) for m in module.modules() for n, t in (m._parameters | m._buffers | vars(m)).items() "
    "if torch.is_tensor(t) and 'sparse' in str(t.layout)]"
)


def variants_of(live: LiveModule, feeds: Feeds) -> list[Variant]:
    types = map(_type, (*live.module.parameters(), *feeds.values()))
    error = max((_SLOW_TYPES.get(name, 0.0) for name in types), default=0.0)
    # A copy of a TorchScript or .pt2 program would still run the original.
    can_copy = not isinstance(live.module, Program)
    return [
        replace(variant, type_error=error, load=variant.load if can_copy else None)
        for variant in (
            *_to_float32(live, feeds),
            *_to_plain_weights(live),
            *_to_dense(live),
            *_to_channels_last(live, feeds),
            *(_without_copies(live, feeds) if can_copy else ()),
        )
    ]


def _to_float32(live: LiveModule, feeds: Feeds) -> Iterator[Variant]:
    stored = [*live.module.parameters(), *live.module.buffers()]
    slow = [item for item in stored if _type(item) in _SLOW_TYPES]
    inputs = {name: value for name, value in feeds.items() if _type(value) in _SLOW_TYPES}
    if not slow and not inputs:
        return
    dtype = _type(max([*slow, *inputs.values()], key=lambda item: item.nbytes))
    cost = "float32 is less precise." if dtype == "float64" else "The weights then take twice the memory."
    conversions = dict.fromkeys(inputs, "float()")
    yield Variant(
        code="slow-dtype",
        headline=f"{dtype} is slower than float32 in torch on this CPU",
        description=f"The module computes in {dtype}.",
        change="converting the module to float32",
        fix=f"Call module.float(){', and give it float32 inputs' * bool(inputs)}. {cost}",
        command=_line("module.float()", conversions),
        load=partial(ChangedModule, live, "module.float()", conversions),
        added_bytes=4 * sum(item.numel() for item in slow),
    )


def _to_plain_weights(live: LiveModule) -> Iterator[Variant]:
    if not (weights := list(_recomputed_weights(live.module))):
        return
    kinds = list(dict.fromkeys(weight.kind for weight in weights))
    statement = "; ".join(
        _removal_code(kind, sorted({weight.attribute for weight in weights if weight.kind is kind}))
        for kind in kinds
    )
    yield Variant(
        code="pruning-mask",
        headline="Pruning masks are applied again at every call"
        if _PRUNING in kinds
        else "Parametrized weights are computed again at every call",
        description=f"Every call computes {counted(len(weights), 'weight')} again, "
        f"for {' or '.join(kind.name for kind in kinds)}.",
        change="computing its weights once",
        fix=f"Once training is over, make them plain weights with {' and '.join(k.remover for k in kinds)}.",
        command=statement,
        load=partial(ChangedModule, live, statement, {}),
        added_bytes=sum(weight.bytes for weight in weights),
    )


def _to_dense(live: LiveModule) -> Iterator[Variant]:
    sparse = {
        f"{owner}.{name}".lstrip("."): item
        for owner, part in live.module.named_modules()
        for name, item in (*part._parameters.items(), *part._buffers.items(), *vars(part).items())
        if isinstance(item, torch.Tensor) and str(item.layout).startswith("torch.sparse")
    }
    if not sparse:
        return
    zeros = 1 - sum(map(_stored_values, sparse.values())) / max(sum(x.numel() for x in sparse.values()), 1)
    yield Variant(
        code="sparse-storage",
        headline="Its sparse tensors are slower than dense ones would be",
        description=f"It stores {listed(sparse, 2)} in a sparse layout, with {percent(zeros)} zeros.",
        change="making its sparse tensors dense",
        fix="Store them with to_dense(). They then take the memory of their zeros too.",
        command=_TO_DENSE,
        load=partial(ChangedModule, live, _TO_DENSE, {}),
        added_bytes=sum(item.numel() * item.element_size() for item in sparse.values()),
    )


def _stored_values(tensor: Any) -> int:
    return (tensor._values() if tensor.is_sparse else tensor.values()).numel()


def _without_copies(live: LiveModule, feeds: Feeds) -> Iterator[Variant]:
    """Proposes to remove each slow call of `contiguous()`, unless the module fails without it."""
    modules = live.module.modules()
    own = {
        base for part in modules for base in type(part).__mro__ if not base.__module__.startswith("torch.")
    }
    codes = (getattr(member, "__code__", None) for base in own for member in vars(base).values())
    if not any(code and "contiguous" in code.co_names for code in codes):
        return
    skipped: list[str] = []
    for line in _costly_copies(live, feeds, skipped) or ():
        if _costly_copies(live, feeds, [*skipped, line]) is not None:
            skipped.append(line)
    if skipped:
        yield Variant(
            code="needless-copy",
            headline="A contiguous() makes a copy that the next layers don't need",
            description=f"It copies a tensor with contiguous() at {listed(skipped)}.",
            change="leaving out that contiguous()",
            fix=f"Remove the call of contiguous() at {listed(skipped)}.",
            command=None,
            load=partial(ModuleWithoutCopies, live, skipped),
            added_bytes=0,
        )


def _costly_copies(live: LiveModule, feeds: Feeds, skipped: Collection[str]) -> list[str] | None:
    """The lines whose `contiguous()` is slowest, apart from the `skipped` ones. None if that run fails."""
    try:
        module, clock = ModuleWithoutCopies(live, skipped), cpu_clock()
        start = clock()
        try:
            module.infer(feeds)
            least = _LEAST_COPY_SHARE * (clock() - start)
        finally:
            module.reset()
    except CannotRun:
        return None
    costly = (line for line, seconds in module.copy_seconds.items() if seconds >= least)
    return sorted(costly, key=lambda line: -module.copy_seconds[line])[:_MOST_COPIES]


def _to_channels_last(live: LiveModule, feeds: Feeds) -> Iterator[Variant]:
    stored = [*live.module.parameters(), *live.module.buffers()]
    ranks = [item.ndim for item in (*stored, *feeds.values()) if item.ndim in _FORMATS]
    if not ranks:
        return
    layout = _FORMATS[rank := max(ranks)]
    call = f"to(memory_format=torch.{layout})"
    weights = [item for item in stored if item.ndim == rank]
    inputs = [name for name, value in feeds.items() if value.ndim == rank and "float" in _type(value)]
    conversions = dict.fromkeys(inputs, call)
    statement = f"module.{call}"
    yield Variant(
        code="memory-format",
        headline=f"Its layers are faster in the {layout} memory format",
        description=f"torch has separate convolution and pooling kernels for the {layout} memory format.",
        change=f"converting the module to {layout}",
        fix=f"Convert the module{' and its inputs' * bool(inputs)} to torch.{layout}. Shapes stay the same.",
        command=_line(statement, conversions),
        load=partial(ChangedModule, live, statement, conversions),
        added_bytes=sum(item.nbytes for item in weights),
    )


def _line(statement: str, conversions: Mapping[str, str]) -> str:
    """One line of Python that changes the module and converts its inputs, named as `forward` names them.

    The input `state.0` is a tensor inside the argument `state`.
    """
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


class ChangedModule(ModuleInstance):
    """A changed copy of a loaded module. It is made by running the same code that the user is shown.

    `code` changes `module`, and `conversions` has a method call for each input that must change with it.
    """

    def __init__(self, live: LiveModule, code: str, conversions: Mapping[str, str]) -> None:
        try:
            module = _copy_sharing_weights(live.module)
            exec(code, {"torch": torch, "module": module})
        except Exception as error:  # a module's own code may refuse the change in any way
            raise CannotRun(describe_error(error)) from None
        self._conversions = {
            name: eval(f"lambda tensor: tensor.{call}", {"torch": torch})
            for name, call in conversions.items()
        }
        # The snapshot need not save parameters: each is the copy's own, or is saved with the original.
        snapshot = Snapshot(module, live.arguments, frozen=True)
        super().__init__(replace(live, module=module), snapshot, {})

    def _run(self, tensors: Mapping[str, Any], observer: Observer | None = None) -> Any:
        converted = {name: convert(tensors[name]) for name, convert in self._conversions.items()}
        return super()._run({**tensors, **converted}, observer)


class ModuleWithoutCopies(ChangedModule):
    """A copy of a module in which `contiguous()` does nothing on the `skipped` lines, given as FILE:LINE."""

    def __init__(self, live: LiveModule, skipped: Collection[str]) -> None:
        super().__init__(live, "", {})
        self._skipped = skipped
        self.copy_seconds = defaultdict[str, float](float)  # by line, for the lines that are not skipped

    def _run(self, tensors: Mapping[str, Any], observer: Observer | None = None) -> Any:
        original, thread, clock = torch.Tensor.contiguous, threading.get_ident(), cpu_clock()

        def contiguous(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1)
            if threading.get_ident() != thread or caller.f_globals.get("__name__", "").startswith("torch."):
                return original(tensor, *args, **kwargs)
            if (line := f"{caller.f_code.co_filename}:{caller.f_lineno}") in self._skipped:
                return tensor
            start = clock()
            if (result := original(tensor, *args, **kwargs)) is not tensor:
                self.copy_seconds[line] += clock() - start
            return result

        with patch.object(torch.Tensor, "contiguous", contiguous):
            return super()._run(tensors, observer)


def _copy_sharing_weights(module: Any) -> Any:
    """Copies only modules and containers, because a full `deepcopy` fails on a lock or a pruned weight."""
    memo = {
        id(item): _alias(item) if isinstance(item, torch.Tensor) else item
        for _, item in reachable_objects({"": module})
        if not _is_structure(item)
    }
    copied = copy.deepcopy(module, memo)
    for part in filter(torch.nn.utils.parametrize.is_parametrized, copied.modules()):
        # Removing a parametrization deletes a property of the class, which the copy shares.
        kind = type(part)
        part.__class__ = type(kind.__name__, kind.__bases__, dict(vars(kind)))
    return copied


def _is_structure(item: Any) -> bool:
    if isinstance(item, partial):
        return any(map(_is_structure, (item.func, *item.args)))
    if isinstance(item, MethodType):
        return isinstance(item.__self__, torch.nn.Module)
    return isinstance(item, torch.nn.Module | torch._C.ScriptModule | dict | list | tuple)


def _alias(tensor: Any) -> Any:
    """A new tensor on the same memory. Converting the copy then leaves the original tensor as it is."""
    if not isinstance(tensor, torch.nn.Parameter):
        return tensor.data
    alias = torch.nn.Parameter(tensor.data, tensor.requires_grad and not tensor.is_inference())
    vars(alias).update(vars(tensor))
    return alias


class _Recomputation(NamedTuple):
    """One reason for which torch recomputes a weight."""

    name: str
    remover: str  # the function in torch.nn.utils that undoes it
    marker: str = ""  # a module with such a weight has an attribute with this suffix, as in `weight_mask`


class _Recomputed(NamedTuple):
    """One weight that is recomputed."""

    kind: _Recomputation
    attribute: str
    bytes: int


_PRUNING = _Recomputation("a pruning mask", "prune.remove", "_mask")
_PARAMETRIZATION = _Recomputation("a parametrization", "parametrize.remove_parametrizations")
# Each hook's type, the attribute in which it keeps its weight's name, and why it recomputes the weight.
_HOOKS = (
    (prune.BasePruningMethod, "_tensor_name", _PRUNING),
    (WeightNorm, "name", _Recomputation("weight norm", "remove_weight_norm", "_g")),
    (SpectralNorm, "name", _Recomputation("spectral norm", "remove_spectral_norm", "_u")),
)


def _recomputed_weights(module: Any) -> Iterator[_Recomputed]:
    for part in module.modules():
        for hook in part._forward_pre_hooks.values():
            for hook_type, key, kind in _HOOKS:
                if isinstance(hook, hook_type):
                    name = getattr(hook, key)
                    yield _Recomputed(kind, name, getattr(part, name).nbytes)
        for name, steps in part.parametrizations.items() if parametrize.is_parametrized(part) else ():
            yield _Recomputed(_PARAMETRIZATION, name, sum(item.nbytes for item in steps.parameters()))


def _removal_code(kind: _Recomputation, attributes: list[str]) -> str:
    """A Python expression that replaces these recomputed weights of `module` with plain ones."""
    call = f"torch.nn.utils.{kind.remover}"
    if kind is _PARAMETRIZATION:
        return f"[{call}(m, n) for m in [*module.modules()] for n in [*getattr(m, 'parametrizations', ())]]"
    if len(attributes) == 1:
        name = attributes[0]
        return f"[{call}(m, {name!r}) for m in module.modules() if hasattr(m, {name + kind.marker!r})]"
    return (
        f"[{call}(m, n) for m in module.modules() for n in {attributes!r} if hasattr(m, n + {kind.marker!r})]"
    )
