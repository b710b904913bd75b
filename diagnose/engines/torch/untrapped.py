"""Finds stalls (instructions slowed by subnormals) in torch that cause no SIGFPE and set no FP status flag.

torch hands exp, tanh, sqrt and the like to MKL, whose stalls are estimated from the operands. For any other
operator that computes on subnormals and sets no flag, this counts the subnormals, whose cost is unknown.
All other stalls are left to the trap counter, which counts SIGFPE signals.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from layerlag.diagnose.engines.protocol import UntrappedCall
from layerlag.diagnose.engines.runner import can_trap
from layerlag.diagnose.engines.torch.tensors import is_dense, tensors_in
from layerlag.diagnose.model.operators import names
from layerlag.kernels import vector_math
from layerlag.kernels.census import census
from layerlag.kernels.fpmode import get_flags, get_flush, set_flags
from layerlag.probes.arrays import as_array

# torch computes float16 and bfloat16 without MKL, so the trap counter already sees their stalls.
_MKL_TYPES = (torch.float32, torch.float64)
# The beginnings of the names of torch's operators whose kernels call other operators that go to MKL.
_CALLERS = (
    "logsumexp",
    "special_logsumexp",
    "soft_margin_loss",
    "quantized_lstm",
    "quantized_gru",
    "quantized_rnn",
)
_CONTROL_FLOW = names("cond while_loop map_impl scan")
# Pointwise operators that never stall (kernels/csrc/stall_rule.h). They only copy, select or round a
# subnormal, or in the case of cosh return 1 for it.
_NO_ARITHMETIC = names(
    "abs ceil clone copysign cosh floor masked_fill neg round signbit threshold_backward trunc where"
)
# The namespaces of torch's own operators.
_BUILT_IN = names("aten prim prims profiler quantized mkldnn onednn")


class MklCalls(TorchDispatchMode):  # type: ignore[misc]
    """Collects an estimate for each call of MKL's vector math that stalls or reads masked attention scores.

    Use it as a dispatch mode around a whole run, or pass single operators to `call`.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[UntrappedCall] = []
        self.reached_mkl = False
        self.cycles = 0  # the CPU cycles in MKL's scalar code for sqrt(0), which is slow but is no stall

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and True would import dynamo, which takes seconds

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(function, *args, **(kwargs or {}))

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the operator, and watches the operators that it calls in turn if they may go to MKL."""
        if isinstance(function, torch._ops.HigherOrderOperator):
            if function.name() in _CONTROL_FLOW:
                args = tuple(partial(self._watch, item) if callable(item) else item for item in args)
            return function(*args, **kwargs)
        tensors = tensors_in([args, kwargs])
        if not tensors or not all(map(is_dense, tensors)):
            return function(*args, **kwargs)
        if is_composite(function):
            return self._watch(
                function._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs
            )
        if _may_call_mkl(function):
            keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
            return self._watch(function.redispatch, keys, *args, **kwargs)
        for name, operand in _mkl_operands(function, args):
            self.reached_mkl, flags = True, get_flags()
            estimate = vector_math.estimate(name, as_array(operand))
            set_flags(flags)  # NumPy clears the underflow flag
            self.cycles += estimate.cycles
            if estimate.total or estimate.masked:
                self.calls.append(UntrappedCall(name, estimate, operand.dtype == torch.float64))
        return function(*args, **kwargs)

    def _watch(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)


@cache
def is_composite(function: Any) -> bool:
    """Whether the operator only calls others. Under inference_mode, torch doesn't decompose it for us."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, function.name())
    return torch._C._dispatch_has_kernel(function.name()) and (
        has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    )


def _may_call_mkl(function: Any) -> bool:
    """Whether the operator's kernel may call another operator that goes to MKL. Any custom operator may."""
    name = function.overloadpacket.__name__
    return name.startswith(_CALLERS) or function.namespace not in _BUILT_IN


def _mkl_operands(function: Any, args: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each MKL function that the operator itself calls, with its operand."""
    # On x86 without MKL, the trap counter sees these stalls, so skip them. On other CPUs, estimate what an
    # x86 build with MKL would do.
    if function.namespace != "aten" or (can_trap() and not torch.backends.mkl.is_available()):
        return
    name = _base_name(function)
    if name == "pow" and not isinstance(args[0], int | float):
        operands = tensors_in(args[0])
        powers = args[1] if isinstance(args[1], list | tuple) else [args[1]] * len(operands)
        roots = (
            x for x, power in zip(operands, powers, strict=True) if type(power) is float and power == 0.5
        )
        yield from (("sqrt", x) for x in roots if x.dtype in _MKL_TYPES)
    elif name in vector_math.FUNCTIONS:
        yield from ((name, x) for x in tensors_in(args[0]) if x.dtype in _MKL_TYPES)


def _base_name(function: Any) -> str:
    """The operator's name, which is the same for its in-place form and its form for lists of tensors."""
    return function.overloadpacket.__name__.removeprefix("_foreach_").rstrip("_")


def unexplained_subnormals(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], tiny: Sequence[Any], is_product: bool
) -> int:
    """The most subnormals in one tensor of `tiny`. Call it if the operator set no FP flag and used no MKL.

    `tiny` are its operands and results that hold tiny values. On x86 without flush-to-zero, arithmetic on a
    subnormal sets a flag, so the kernel must have suppressed it. In other settings, or if the operator does
    no arithmetic, the result is 0. Only float32 and float64 count, as hardware for bfloat16 products flushes.
    """
    name = _base_name(function)
    if function.namespace in _BUILT_IN:
        is_arithmetic = is_product or (torch.Tag.pointwise in function.tags and name not in _NO_ARITHMETIC)
        only_copies = name == "pow" and type(args[1]) in (int, float) and args[1] in (0, 1)
        if not is_arithmetic or only_copies:
            return 0
    if get_flush() or not can_trap():
        return 0
    unread = args[0] if kwargs.get("beta") == 0 else None  # such an addend is often uninitialised memory
    read = (item for item in tiny if item is not unread and item.dtype in _MKL_TYPES)
    return max((census(as_array(item)).subnormal for item in read), default=0)
