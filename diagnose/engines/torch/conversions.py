"""Finds the places where a module's code turns a tensor into a Python value while it is traced.

A trace records only torch operations. When the code converts a tensor, as in `if x.any()`, `x.item()` or
`len(x)`, the trace keeps that value and the branch that it led to, whatever the input.
"""

import ast
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

import torch

from layerlag.diagnose.engines.live_source import Conversion
from layerlag.diagnose.engines.torch.tensors import tensors_in
from layerlag.diagnose.model.operators import names

_COMPARISONS = names("equal allclose __contains__")
_TO_PYTHON = _COMPARISONS | names(
    "__bool__ is_nonzero __int__ __index__ __float__ __complex__ item tolist numpy __array__ __dlpack__"
)
_FROM_PYTHON = names("tensor as_tensor asarray new_tensor")
_LIBRARY = re.compile(r"(torch|numpy|layerlag)\b")  # modules that are not the user's own code
# A size that is computed in floating point may round differently in another engine.
_RELATIVE_ROUNDING = 1e-6
# Calls that check or print their arguments, and have no effect on the module's result.
_REPORTING_CALL = re.compile(
    r"print|(torch\.)?_assert|torch\._check\w*|warnings\.warn"
    r"|([\w.]+\.)?_?(log|logger|logging)\.(debug|info|warn|warning|warning_once|error)",
    re.IGNORECASE,
)


class ConversionRecorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Makes `tests`: extra graph outputs that show if a converted value differs from the traced one.

    A test is the bool itself for a branch, and otherwise the number of values that differ. `entry` is the
    code that calls the module. Conversions that only lead to an error or a printed message are ignored.
    """

    def __init__(self, entry: CodeType) -> None:
        super().__init__()
        self._entry = entry
        self.conversions: list[Conversion] = []
        self.tests: list[Any] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Turns recording on. It patches `__hash__` to see a length used as a key, as in `d[x.shape[1]]`."""

        def hash_of(tensor: Any) -> int:
            is_length = torch._C._get_tracing_state() and not tensor.dim() and tensor.dtype == torch.int64
            if is_length and _is_module_code(sys._getframe(1)):
                with torch._C.DisableTorchFunction():
                    self._record([tensor])
            return id(tensor)

        with patch.object(torch.Tensor, "__hash__", hash_of), self:
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if not torch._C._get_tracing_state():
            return function(*args, **kwargs)
        operands = tensors_in([args, kwargs])
        if name in _TO_PYTHON:
            result = function(*args, **kwargs)
            self._record(operands, result if isinstance(result, bool) and name not in _COMPARISONS else None)
            return result
        if name == "unbind":  # a loop over a tensor calls this, and runs once for each result
            self._record([operands[0].size(args[1] if args[1:] else kwargs.get("dim", 0))])
        # Torch itself converts a tensor that stands for a number, as in `torch.tensor([n])` or `scale=n`.
        # No hook sees that, so it is detected by the call adding no use of that tensor to the trace.
        numbers = [item for item in operands if not item.dim() or name in _FROM_PYTHON]
        values = [torch._C._get_value_trace(item) for item in numbers]
        uses = [len(value.uses()) for value in values]
        result = function(*args, **kwargs)
        if results := {id(item) for item in tensors_in(result)}:
            for item, value, before in zip(numbers, values, uses, strict=True):
                gives_only_its_type = name == "new_tensor" and item is args[0]
                if len(value.uses()) == before and id(item) not in results and not gives_only_its_type:
                    self._record([item])
        return result

    def _record(self, tensors: list[Any], branch: bool | None = None) -> None:
        frames = list(self._module_frames())
        own = list(filter(_is_module_code, frames))
        is_caught = any(frame.f_lineno in _catching_lines(frame.f_code.co_filename) for frame in own)
        if not is_caught and any(
            frame.f_lineno in _reporting_lines(frame.f_code.co_filename) for frame in frames
        ):
            return
        frame = (own or frames)[0]
        file, line = frame.f_code.co_filename, frame.f_lineno
        place = f"{file.rpartition('site-packages/')[2]}:{line}"
        # Constructors such as `torch.LongTensor([n])` turn the tracer off while they read their values.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C._dispatch_key_parse("Tracer"), False):
            if branch is None:
                tests = [_count_of_changed_values(each) for item in tensors for each in (*item.shape, item)]
            else:
                # `.bool()` may return the same tensor. Without the clone, the module's later uses of that
                # tensor would then be traced through this cast.
                tests = [tensors[0].clone().bool().long().reshape(1)]
        self.tests += tests
        self.conversions += [Conversion(place, linecache.getline(file, line).strip(), branch)] * len(tests)

    def _module_frames(self) -> Iterator[FrameType]:
        """The call stack, from the innermost frame out to the module's caller."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not self._entry:
            yield frame
            frame = frame.f_back


def _is_module_code(frame: FrameType) -> bool:
    return not _LIBRARY.match(frame.f_globals.get("__name__", ""))


def _count_of_changed_values(tensor: Any) -> Any:
    with untraced():
        traced = tensor.detach().clone()
        rounding = _RELATIVE_ROUNDING * traced.abs() if tensor.is_floating_point() else None
    changed = tensor != traced if rounding is None else (tensor - traced).abs() > rounding
    return changed.long().reshape(-1).sum(0, keepdim=True)


@contextmanager
def untraced() -> Iterator[None]:
    """Keeps the operations in the block out of the trace."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


def _syntax_nodes(file: str) -> Iterator[ast.AST]:
    with suppress(SyntaxError):
        yield from ast.walk(ast.parse("".join(linecache.getlines(file))))


@cache
def _catching_lines(file: str) -> set[int]:
    """The lines in a `try` that recovers from errors. An error there acts as a branch, so it matters."""
    return {
        line
        for node in _syntax_nodes(file)
        if isinstance(node, ast.Try) and not all(_always_raises(handler.body) for handler in node.handlers)
        for line in range(node.lineno, node.handlers[0].lineno)
    }


@cache
def _reporting_lines(file: str) -> set[int]:
    """The lines of a source file whose values can lead only to an error or a message."""
    lines = set[int]()
    for function in (node for node in _syntax_nodes(file) if isinstance(node, ast.FunctionDef)):
        statements = list(_statements(function.body))
        reporting = {line for each in statements if _only_reports(each) for line in _own_lines(each)}
        # Add assignments to variables that only those lines read, as in `n = x.item()`, `assert n < 9`.
        reads = [n for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
        reported = {node.id for node in reads} - {node.id for node in reads if node.lineno not in reporting}
        for each in statements:
            match each:
                case ast.Assign([ast.Name(variable)]) if variable in reported:
                    reporting.update(_own_lines(each))
        lines |= reporting
    return lines


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements at any depth, apart from those in a `try`, where an error may change the result."""
    for statement in body:
        yield statement
        if isinstance(statement, ast.If | ast.For | ast.While | ast.With):
            yield from _statements([*statement.body, *getattr(statement, "orelse", [])])


def _own_lines(statement: ast.stmt) -> range:
    """The lines of a statement, without the body of an `if`."""
    last = statement.test if isinstance(statement, ast.If) else statement
    return range(statement.lineno, (last.end_lineno or 0) + 1)


def _only_reports(statement: ast.stmt) -> bool:
    """Whether the statement's own expression can lead only to an error or a message."""
    match statement:
        case ast.If(test, body, orelse) if not _contains(test, ast.NamedExpr):
            return _always_raises(body) or _always_raises(orelse) or all(map(_only_reports, body + orelse))
        case ast.Expr(ast.Call(function)):
            return bool(_REPORTING_CALL.fullmatch(ast.unparse(function)))
    return isinstance(statement, ast.Assert | ast.Raise) and not _contains(statement, ast.NamedExpr)


def _always_raises(body: list[ast.stmt]) -> bool:
    leaves = any(_contains(statement, ast.Return, ast.Break, ast.Continue) for statement in body)
    return any(isinstance(statement, ast.Raise) for statement in body) and not leaves


def _contains(tree: ast.AST, *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in ast.walk(tree))
