"""Weights that the file also lists as inputs, which an engine can neither fold nor put in its own layout."""

from collections.abc import Iterator

from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.base.wording import named
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.editor import Editor, Proposal, Site


def propose(model: Profiled) -> Iterator[Proposal]:
    held = [step for step in model.plan.steps if step.overridable and model.seconds_in([step])]
    if not held:
        return
    norms = [step for step in held if is_listed_norm(step)]
    layers = model.costliest_first(norms or held)
    yield Proposal(
        kind="layout",
        code="unfused-batchnorm" if norms else "layout-conversion",
        observation=(
            f"The file lists the weights of {named(layers)} as inputs, so the engine can't "
            f"{'fold' if norms else 'rearrange'} them ({model.cost(model.seconds_in(norms or held))})."
        ),
        layers=layers,
        change="taking the weights out of the graph's inputs",
        fix="Remove the initializers from graph.input, or export with keep_initializers_as_inputs=False.",
        sites=[Site(model.plan.steps, _unlist)],
        quiet=not norms,
    )


def is_listed_norm(step: Step) -> bool:
    return step.op_type == "BatchNormalization" and bool(step.overridable)


def _unlist(draft: Editor) -> None:
    draft.overridable.clear()
