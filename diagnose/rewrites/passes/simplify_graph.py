"""Three rewrites that remove needless work from a graph and change none of its arithmetic.

- unlist-weights: removes the weights from the graph's inputs, where old exporters list them, so that a
  runtime may fold and prepack them. It skips a model that lists them on purpose, for the caller to override.
- fold-shapes: replaces arithmetic on shapes by a constant, where the result is the same for every input. A
  Reshape's computed target also becomes a constant if 0 and -1 can stand for all of its varying lengths.
- share-duplicates: where several steps (operators) compute the same result, only the first is kept. They need
  the same operator, attributes and inputs, or else shape inference must show that their results are equal, as
  for the batch size of two tensors. Identity, Dropout, random and custom operators always stay, as do steps
  with subgraphs, several outputs or a weight that the file also lists as an input.

In an inferred shape, a number below SYMBOL_LIMIT is a symbol for a length that varies with the input.
"""

from collections import defaultdict
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model import operators
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.shape_inference import SYMBOL_LIMIT
from layerlag.diagnose.rewrites.structure import Structure


def initializer_sites(model: Structure) -> list[Site]:
    everywhere = Site(model.plan.steps, lambda editor: editor.overridable.clear())
    return [everywhere] if model.plan.graph.overridable and not model.plan.graph.optional_inputs else []


def shape_sites(model: Structure) -> list[Site]:
    found = []
    for step in model.plan.steps:
        if step.writes and (value := model.lengths.tensors.known(step.writes[0])) is not None:
            found.append(Site([step], partial(Editor.replace_with_value, step=step, value=value)))
        elif step.op_type == "Reshape" and (target := _constant_target(model, step)) is not None:
            producer = model.plan.producers[step.proto.input[1]]
            found.append(Site([producer, step], partial(_reshape, step=step, target=target), [producer]))
    return found


def _constant_target(model: Structure, step: Step) -> np.ndarray | None:
    """A constant target for the Reshape: 0 copies a length of the input, and -1 stands for the remainder."""
    data, name = step.proto.input
    tensors = model.lengths.tensors
    if name not in model.plan.producers or tensors.known(name) is not None:
        return None
    if (symbolic := tensors.get(name)) is None or (step.attribute("allowzero") and 0 in symbolic):
        return None
    kept = dict(enumerate(model.lengths.of.get(data, ())))
    target = [
        0 if n < SYMBOL_LIMIT and kept.get(axis) == n else n for axis, n in enumerate(symbolic.tolist())
    ]
    # A remaining symbol must become -1, which Reshape can't work out if another length varies and may be 0.
    if min(target) < SYMBOL_LIMIT and sum(length <= 0 for length in target) > 1:
        return None
    return np.maximum(np.array(target, np.int64), -1)


def _reshape(editor: Editor, step: Step, target: np.ndarray) -> None:
    editor.replace(step, "Reshape", step.proto.input[0], target)


def duplicate_sites(model: Structure) -> list[Site]:
    """All duplicates form one edit, because sharing a step can turn its readers into duplicates too."""
    firsts = defaultdict[tuple, list[Step]](list)
    by_contents: dict[tuple, Step] = {}
    same: dict[str, str] = {}
    repeats: dict[Step, Step] = {}
    for step in filter(_is_pure, model.plan.steps):
        inputs = (None if name in step.constants else same.get(name, name) for name in step.proto.input)
        alike = firsts[step.node.operator, *inputs]
        first = next((other for other in alike if _has_same_constants(model, step, other)), None)
        if (lengths := model.lengths.tensors.get(step.writes[0])) is not None:
            first = by_contents.setdefault((lengths.dtype, lengths.shape, lengths.tobytes()), first or step)
        if first and first is not step:
            same[step.writes[0]], repeats[step] = first.writes[0], first
        else:
            alike.append(step)
    steps = [*dict.fromkeys(repeats.values()), *repeats]
    return [Site(steps, partial(_share, repeats=repeats), [*repeats])] if repeats else []


def _is_pure(step: Step) -> bool:
    is_random = step.op_type in operators.RANDOM or step.op_type == "Dropout"
    is_plain = not step.proto.domain and len(step.proto.output) == 1 and not step.node.has_subgraph
    return is_plain and not is_random and not step.overridable and step.op_type != "Identity"


def _has_same_constants(model: Structure, step: Step, other: Step) -> bool:
    pairs = zip(step.proto.input, other.proto.input, strict=True)
    return all(
        (model.shape(a), model.dtype(a)) == (model.shape(b), model.dtype(b))
        and isinstance(value := model.constant(a), np.ndarray)
        and value.tobytes() == model.constant(b).tobytes()
        for a, b in pairs
        if a != b and a in step.constants
    )


def _share(editor: Editor, repeats: dict[Step, Step]) -> None:
    for step, first in repeats.items():
        editor.replace_with_value(step, first.writes[0])
