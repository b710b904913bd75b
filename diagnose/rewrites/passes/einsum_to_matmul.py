"""einsum-as-matmul: writes an Einsum as Transpose, Reshape and MatMul, whose weight the runtime can prepack.

    Einsum(A, B)  =  MatMul(A as (batch, rows, summed), B as (batch, summed, columns)),  transposed as needed

The Einsum must have two float operands of known rank and sum over at least one shared axis. It may not take a
diagonal, sum over an axis of one operand alone, or broadcast a summed axis. If it has several summed or
column axes, all the summed and column axes must have fixed lengths.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.structure import Structure


@dataclass(frozen=True)
class _Product:
    """An Einsum equation, with its letters grouped by their role in the MatMul. Digits replace `...`."""

    terms: Sequence[str]
    result: str
    batch: str
    rows: str
    summed: str
    columns: str
    lengths: dict[str, int]  # the length of each letter's axis, unless it varies with the model's inputs

    def size(self, letters: str) -> int | None:
        return math.prod(self.lengths.get(letter, 0) for letter in letters) or None


def sites(model: Structure) -> list[Site]:
    products = ((step, _product(model, step)) for step in model.steps("Einsum"))
    return [Site([step], partial(_multiply, step=step, form=form)) for step, form in products if form]


def _product(model: Structure, step: Step) -> _Product | None:
    names = _operands(step)
    given, arrow, result = step.attribute("equation").replace(" ", "").partition("->")
    if len(names) != 2 or model.dtype(step.writes[0]).kind != "f" or None in map(model.fixed, names):
        return None
    written = given.split(",")[:: 1 if names == list(step.proto.input) else -1]
    spans = [
        len(model.shape(name)) - len(term.replace("...", ""))
        for name, term in zip(names, written, strict=True)
    ]
    ellipsis = "9876543210"[10 - max(spans) :]
    left, right = (
        term.replace("...", ellipsis[len(ellipsis) - span :])
        for term, span in zip(written, spans, strict=True)
    )
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    result = result.replace("...", ellipsis)
    if any(len(set(term)) < len(term) for term in (left, right)) or not set(left) ^ set(right) <= set(result):
        return None  # a diagonal, or a sum over one operand
    summed = "".join(letter for letter in left if letter not in result)
    seen = [
        dict(zip(term, model.shape(name), strict=True))
        for term, name in zip((left, right), names, strict=True)
    ]
    fixed = [*zip(left + right, (n for name in names for n in model.fixed(name) or ()), strict=True)]
    if not summed or any(seen[0][c] != seen[1][c] or {(c, 1), (c, None)} <= {*fixed} for c in summed):
        return None  # Einsum can broadcast an axis that it sums over, and MatMul can't
    form = _Product(
        (left, right),
        result,
        batch="".join(letter for letter in result if letter in left and letter in right),
        rows="".join(letter for letter in result if letter not in right),
        summed=summed,
        columns="".join(letter for letter in result if letter not in left),
        lengths={letter: length for letter, length in fixed if length},
    )
    # Only axes of fixed lengths are merged, because Reshape can't work out a -1 when the batch is empty.
    merges = len(summed) > 1 or len(form.columns) > 1
    return None if merges and not form.size(summed + form.columns) else form


def _operands(step: Step) -> list[str]:
    """The step's inputs with a constant last, because MatMul prepacks only its second input."""
    return sorted(step.proto.input, key=step.constants.__contains__)


def _multiply(editor: Editor, step: Step, form: _Product) -> None:
    def transpose(value: str, letters: str, wanted: str) -> str:
        order = [letters.index(letter) for letter in wanted]
        return value if letters == wanted else editor.add_before(step, "Transpose", value, perm=order)

    def reshape(value: str, kept: int, *lengths: int | None) -> str:
        return editor.add_before(step, "Reshape", value, [0] * kept + [length or 0 for length in lengths])

    batch, rows, summed, columns = form.batch, form.rows, form.summed, form.columns
    left, right = _operands(step)
    left = transpose(left, form.terms[0], batch + rows + summed)
    right = transpose(right, form.terms[1], batch + summed + columns)
    if len(summed) > 1:
        left = reshape(left, len(batch + rows), form.size(summed))
    if len(summed) > 1 or len(columns) > 1:
        right = reshape(right, len(batch), form.size(summed), form.size(columns))
    elif not columns:
        right = editor.add_before(step, "Unsqueeze", right, [len(batch) + 1])
    if not rows:
        left = editor.add_before(step, "Unsqueeze", left, [len(batch)])
    if batch and len(rows) > 1:
        right = editor.add_before(step, "Unsqueeze", right, [*range(len(batch), len(batch + rows) - 1)])
    product = editor.add_before(step, "MatMul", left, right)
    if not rows:
        product = editor.add_before(step, "Squeeze", product, [len(batch)])
    if not columns:
        product = editor.add_before(step, "Squeeze", product, [len(batch + rows)])
    if len(columns) > 1:
        product = reshape(product, len(batch + rows), *(form.lengths[letter] for letter in columns))
    editor.replace_with_value(step, transpose(product, batch + rows + columns, form.result))
