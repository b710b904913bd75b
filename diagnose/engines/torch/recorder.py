"""Records each torch operator of one run: its work, from its operands' shapes, and its stalls.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal. Stalls are counted by trapping
floating-point exceptions. Each trap is slow, so a count stops at a budget. An operator that exceeds the
budget is run again on a part of its operands, if they can be cut, and that count is scaled up. A value is
tiny if it is so small that its products may be subnormal.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from layerlag.diagnose.engines.protocol import OperatorRun, OperatorWork, Stalls, TrapBudget
from layerlag.diagnose.engines.runner import can_trap
from layerlag.diagnose.engines.torch.layers import Label
from layerlag.diagnose.engines.torch.operator_work import multiply_adds, operator_work
from layerlag.diagnose.engines.torch.tensors import is_dense, tensors_in
from layerlag.diagnose.engines.torch.untrapped import MklCalls, is_composite, unexplained_subnormals
from layerlag.diagnose.model.operators import names
from layerlag.kernels import vector_math
from layerlag.kernels.census import Census, census, exponent_histogram
from layerlag.kernels.counting import holds_below, holds_subnormals
from layerlag.kernels.floatbits import TINY
from layerlag.kernels.fpmode import Flags, get_flags, set_flags
from layerlag.probes.arrays import as_array
from layerlag.probes.trap.counter import TrapCounter

# Only pointwise operators and those below are rerun on part of their operands. Others could crash on
# shapes that don't fit. For _FIRST_OPERAND_ONLY, the other operands stay whole.
_PRODUCTS = names("mm bmm addmm baddbmm")
_FIRST_OPERAND_ONLY = names(
    "convolution native_batch_norm native_layer_norm _softmax _log_softmax avg_pool2d mean sum"
)
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# Each cut keeps 1/_SHRINK of an axis. The last axis is cut in blocks of _VECTOR values.
_SHRINK, _VECTOR, _GOLDEN = 4, 16, (5**0.5 - 1) / 2

# An amount of work, and the operands on which the operator does that much work.
_Part = tuple[int, Sequence[Any]]

# These cycle counts are fitted to eager modules timed on two Intel Xeons, on one thread with flush-to-zero.
# The cost of calling a layer from Python.
_LAYER_CYCLES = 12_000


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Hooks torch's dispatcher, and so sees the kernels that torch really chose.

    It is also a layer `Observer`, which is how each operator gets the name of its layer.
    """

    supports_higher_order_operators = True

    def __init__(
        self, stored: Mapping[str, Any], inputs: Mapping[str, Any], budget: TrapBudget | None
    ) -> None:
        """With no `budget`, nothing is trapped, and values count as tiny if they could stall Intel's MKL."""
        super().__init__()
        self._stored, self._inputs = _NamesByMemory(stored), _NamesByMemory(inputs)
        self._traps_left, self._traps_per_operator = budget or (0, 0)
        self._tiny_below = TINY if budget else vector_math.TINY
        self._seen: list[OperatorRun] = []
        self._layer_start = 0
        # For each block of memory, the positions in `_seen` of the operators that wrote tiny values into it.
        self._tiny_writers: dict[int, list[int]] = {}
        # The names of the stored tensors and inputs that hold subnormals when the run begins.
        self._with_subnormals = {
            name
            for name, item in (*stored.items(), *inputs.items())
            if _can_stall(item) and holds_subnormals(as_array(item))
        }

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and True would import dynamo, which takes seconds

    def begin(self) -> None:
        self._layer_start = len(self._seen)

    def end(self) -> None:
        pass

    def name(self, label: Label) -> None:
        for at, item in enumerate(self._seen[self._layer_start :], self._layer_start):
            cycles = item.load.cycles + _LAYER_CYCLES * (at == self._layer_start)
            self._seen[at] = replace(item, **label._asdict(), load=item.load._replace(cycles=cycles))

    def operations(self) -> list[OperatorRun]:
        """The recorded operators. One in no layer, like a sum of gradients, joins the layer before it."""
        last = next((item for item in self._seen if item.layer), None)
        label = Label(last.layer, last.op, last.call) if last else Label("forward", "forward")
        named = []
        for item in self._seen:
            label = Label(item.layer, item.op, item.call) if item.layer else label
            named.append(replace(item, **label._asdict()))
        return named

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.namespace in ("profiler", "prim"):
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # so that this method's own calls aren't taken for layers
            if isinstance(function, torch._ops.HigherOrderOperator):
                return self._record_whole(function, args, kwargs)
            if is_composite(function) and all(map(is_dense, tensors_in(args))):
                with self:
                    return function._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return self._record(function, args, kwargs)

    def _record_whole(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Records `cond` and the like as one operator, since a dispatch mode can't see inside them."""
        mkl = MklCalls()
        result, stalls, flags = _count_stalls(partial(mkl.call, function), args, kwargs, self._trap_limit())
        self._traps_left -= stalls.traps
        stored = self._stored.of(filter(is_dense, tensors_in(args)))
        run = OperatorRun(
            "", "", function.name(), stalls, flags, OperatorWork(), (), Census(), stored, (), ()
        )
        self._seen.append(replace(run, untrapped=tuple(mkl.calls)))
        return result

    def _record(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        operator, read = function.overloadpacket.__name__, tensors_in([args, kwargs])
        dense = [item for item in read if is_dense(item)]
        stored = [item for item in dense if self._stored.of([item])]
        writers = [self._tiny_writers.get(_memory(item), []) for item in dense]
        tiny_from = {
            at for item, ats in zip(dense, writers, strict=True) if ats and self._is_tiny(item) for at in ats
        }
        mkl = MklCalls()
        result, stalls, flags = self._run(function, args, kwargs, mkl)
        outputs = tensors_in(result) or (read[:1] if function._schema.is_mutable else [])
        # A view computes nothing, and the result of `empty` is uninitialised memory.
        is_blank = "empty" in operator
        written = [] if function.is_view or is_blank or operator == "_unsafe_view" else outputs
        arrays = [] if is_blank or (stored and not written) else [*filter(_can_stall, outputs)]
        counts = [census(as_array(item)) for item in arrays]
        tiny = [*filter(self._is_tiny, arrays)]
        load, unexplained = operator_work(operator, args, read, stored, written), 0
        if written and not (flags or stalls.traps or mkl.reached_mkl):
            met = [*tiny, *filter(self._may_hold_subnormals, filter(is_dense, tensors_in(args)))]
            unexplained = unexplained_subnormals(function, args, kwargs, met, load.multiply_adds > 0)
        if written or is_blank:
            self._note_written([*filter(is_dense, outputs)], tiny)
        self._seen.append(
            OperatorRun(
                layer="",
                op="",
                operator=operator,
                stalls=stalls,
                flags=flags,
                load=load._replace(cycles=load.cycles + mkl.cycles),
                shape=tuple(outputs[0].shape) if outputs and not outputs[0].is_nested else (),
                census=sum(counts, Census()),
                stored=self._stored.of(stored) if written else (),
                inputs=self._inputs.of(dense) if written else (),
                tiny_from=tuple(sorted(tiny_from)),
                exponents=exponent_histogram(as_array(tiny[0])) if tiny and written and not tiny_from else {},
                untrapped=tuple(mkl.calls),
                unexplained=unexplained,
            )
        )
        return result

    def _is_tiny(self, tensor: Any) -> bool:
        return _can_stall(tensor) and holds_below(as_array(tensor), self._tiny_below)

    def _may_hold_subnormals(self, tensor: Any) -> bool:
        names = self._stored.of([tensor]) + self._inputs.of([tensor])
        return _memory(tensor) in self._tiny_writers or not self._with_subnormals.isdisjoint(names)

    def _run(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], mkl: MklCalls
    ) -> tuple[Any, Stalls, Flags]:
        if function.is_view:
            return function(*args, **kwargs), Stalls(), Flags.NONE
        result, stalls, flags = _count_stalls(partial(mkl.call, function), args, kwargs, self._trap_limit())
        if stalls.at_least:
            stalls = _estimate_stalls(function, args, kwargs, result, stalls, self._traps_per_operator)
        self._traps_left -= stalls.traps
        return result, stalls, flags

    def _trap_limit(self) -> int:
        return max(self._traps_left, self._traps_per_operator)

    def _note_written(self, outputs: Sequence[Any], tiny: Sequence[Any]) -> None:
        for item in outputs:
            if item.nbytes >= item.untyped_storage().nbytes():
                self._tiny_writers.pop(_memory(item), None)
        for item in tiny:
            self._tiny_writers.setdefault(_memory(item), []).append(len(self._seen))


class _NamesByMemory:
    """Finds the names of tensors by their memory, so that a view of a named tensor is recognised too."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._spans: defaultdict[int, list[tuple[range, str]]] = defaultdict(list)
        self._kept = [item.detach() for item in tensors.values()]  # so that nothing else gets their memory
        for name, item in tensors.items():
            self._spans[_memory(item)].append((_span(item), name))

    def of(self, tensors: Iterable[Any]) -> tuple[str, ...]:
        names = (
            name
            for item in tensors
            for span, name in self._spans.get(_memory(item), ())
            if span.start < _span(item).stop and _span(item).start < span.stop
        )
        return tuple(dict.fromkeys(names))


def _memory(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr()


def _span(tensor: Any) -> range:
    """The range of addresses that the tensor's values lie in."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _can_stall(tensor: Any) -> bool:
    """Whether the type can stall. float16 can't: torch widens it, which makes its subnormals normal."""
    return tensor.dtype in (torch.float32, torch.float64, torch.bfloat16) and is_dense(tensor)


def _count_stalls(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traps: int
) -> tuple[Any, Stalls, Flags]:
    """Calls the operator. Returns its result, its stalls up to `traps` traps, and the flags it raised."""
    if not (traps and can_trap()):
        set_flags(Flags.NONE)
        return function(*args, **kwargs), Stalls(), get_flags()
    counter = TrapCounter(traps, traps, alone=True)
    with counter.running():
        set_flags(Flags.NONE)
        result = function(*args, **kwargs)
        flags = get_flags()
    count = counter.read()
    at_least = count.capped or bool(count.missed)
    return result, Stalls(count.total, count.total + count.free, at_least=at_least), flags


def _estimate_stalls(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, seen: Stalls, traps: int
) -> Stalls:
    """Counts ever larger parts of the operands while the budget lasts, and scales a count up to the whole.

    `seen` is the incomplete count of the whole operator, which is returned if the operands can't be cut.
    """
    name = function.overloadpacket.__name__
    divisible = name in _PRODUCTS | _FIRST_OPERAND_ONLY | {_ATTENTION} or torch.Tag.pointwise in function.tags
    if not divisible or tensors_in(kwargs) or not tensors_in(args):
        return seen
    whole, best, spent = _size(name, args, result), seen, seen.traps
    random_state = torch.get_rng_state()
    parts = [(whole, args)]
    while parts[-1][0] * _SHRINK > traps and (smaller := _smaller_part(function, parts[-1], kwargs)):
        parts.append(smaller)
    for (size, part), (larger, _) in pairwise(reversed(parts)):
        stalls = _count_stalls(function, part, kwargs, traps)[1]
        spent += stalls.traps
        if best is seen or not stalls.at_least:
            best = Stalls(max(round(stalls.ops * whole / size), seen.ops), 0, True, stalls.at_least)
        if stalls.at_least or stalls.traps * larger / size > traps:
            break
    torch.set_rng_state(random_state)
    return best._replace(traps=spent)


def _smaller_part(function: Any, whole: _Part, kwargs: Mapping[str, Any]) -> _Part | None:
    """A smaller part on which the operator runs, if there is one."""
    name, (size, args) = function.overloadpacket.__name__, whole
    for part in _parts(name, args):
        try:
            result = function(*_safe_to_write(function, part), **kwargs)
        except (RuntimeError, IndexError):  # the operands don't fit when cut that way
            continue
        if 0 < (smaller := _size(name, part, result)) < size:
            return smaller, part
    return None


def _safe_to_write(function: Any, args: Sequence[Any]) -> Sequence[Any]:
    """Copies the operands of an in-place operator, since they are needed unchanged for the count."""
    is_mutable = function._schema.is_mutable
    return [item.clone() if is_mutable and isinstance(item, torch.Tensor) else item for item in args]


def _size(name: str, args: Sequence[Any], result: Any) -> int:
    written = tensors_in(result)
    return multiply_adds(name, args, written) or max(item.numel() for item in (*tensors_in(args), *written))


def _parts(name: str, args: Sequence[Any]) -> Iterator[list[Any]]:
    """The operands cut along each axis in turn.

    The longest axis comes first, because torch uses other kernels for very thin operands.
    """
    tensors = {at: item for at, item in enumerate(args) if isinstance(item, torch.Tensor)}
    cuts = _cuts(name, tensors) if all(map(is_dense, tensors.values())) else []
    for length, cut in sorted(cuts, key=lambda entry: -entry[0]):
        block = _VECTOR if -1 in cut.values() else 1
        if length >= 2 * block:
            chosen = _spread_indices(length // block, block)
            yield [
                _select(item, cut.get(at), chosen) if at in tensors else item for at, item in enumerate(args)
            ]


def _cuts(name: str, tensors: Mapping[int, Any]) -> Iterator[tuple[int, dict[int, int]]]:
    """Each way to cut the operands: a length, and the axis of that length in each operand that is cut."""

    def along(main: int, axis: int, others: Iterable[int]) -> tuple[int, dict[int, int]]:
        length = tensors[main].shape[axis]
        shared = (at for at in others if tensors[at].dim() >= -axis and tensors[at].shape[axis] == length)
        return length, dict.fromkeys([main, *shared], axis)

    if name in _PRODUCTS:
        *bias, first, second = tensors
        yield along(first, -2, bias)
        yield along(second, -1, bias)
        yield tensors[first].shape[-1], {first: -1, second: -2}
        yield from [along(first, -3, tensors)] if "bmm" in name else []
    elif name == _ATTENTION:  # its kernel doesn't check the batch or the heads, so cut only the queries
        yield along(0, -2, tensors.keys() - {1, 2})
    else:
        main = 0 if name in _FIRST_OPERAND_ONLY else max(tensors, key=lambda at: tensors[at].numel())
        for axis in range(-tensors[main].dim(), 0):
            yield along(main, axis, () if name in _FIRST_OPERAND_ONLY else tensors)


def _select(tensor: Any, axis: int | None, chosen: Any) -> Any:
    """Copies the chosen indices of an axis. The copy keeps the memory layout, which decides the kernel."""
    if axis is None:
        return tensor.clone()
    return torch.empty_like(tensor.narrow(axis, 0, len(chosen))).copy_(tensor.index_select(axis, chosen))


def _spread_indices(blocks: int, block: int) -> Any:
    """Indices of a quarter of the blocks, spread over the axis.

    Offsets by the golden ratio keep the choice from matching a pattern, such as every fourth channel.
    """
    wanted = max(blocks // _SHRINK, 1)
    starts = (int((index + (index + 1) * _GOLDEN % 1) * blocks / wanted) * block for index in range(wanted))
    return torch.tensor([start + offset for start in starts for offset in range(block)])
