"""Exports a torch module to ONNX, and makes dynamic ("open") each axis on which the export stays correct.

The module is traced on the sample, the user's first input. A probe is an input of another size, on which the
export is compared with the module. Guards are added nodes that refuse the sizes where the two would differ.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.live_source import ModuleSource
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.experiments.agreement import SAME_ARITHMETIC, Reference
from layerlag.diagnose.experiments.check_inputs import Axis, CheckInput, given_inputs, open_axes, other_sizes
from layerlag.diagnose.experiments.loaded_model import (
    DeployedModel,
    LoadedModel,
    ModelFiles,
    OnnxModel,
    keeps_a_state,
)
from layerlag.diagnose.inputs import Sample
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import InputSpec
from layerlag.diagnose.optimizing.constant_folding import with_constants_folded
from layerlag.diagnose.optimizing.interface import interface_for
from layerlag.diagnose.optimizing.size_guards import SizeGuards
from layerlag.diagnose.rewrites.registry import rewrite
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.isa import host_lanes
from layerlag.probes.cpu import allowed_cpus

# A module takes long to run on an input of more values than this, so it is tried at fewer sizes.
_LARGE_INPUT = 100_000
# Errors are relative to each output's largest value, not to each element. This test seldom fails, which
# saves time: a failure reruns the module to see whether rounding explains it. The written file is later
# checked element by element, on the same probes.
_PROBE_TOLERANCE = replace(SAME_ARITHMETIC, relative_to_largest=True)

_Axes = tuple[Axis, ...]  # axes whose lengths change together
_Probes = dict[_Axes, list[CheckInput]]


@dataclass(frozen=True)
class Export:
    graph: Graph
    notes: list[str]  # on the sizes that the module takes and the export refuses
    reference: Reference  # the module, with its outputs on `sizes`
    sizes: list[CheckInput]  # inputs of other sizes, that both the module and the export take


def exported(module: OpenedModel, sample: Sample, files: ModelFiles) -> Export:
    source = cast(ModuleSource, module.source)
    with module.deployed() as deployment:
        if not source.is_pretrained and deployment.call(keeps_a_state, sample.feeds):
            raise LayerlagError(
                f"{source.name} changes its outputs between calls, and an export keeps no state. "
                "Make the state an input and an output, and name them with --state."
            )
    announce("Finding the sizes that the module takes")
    # These runs are not timed, so they can use two threads. A user's own code is run on only one.
    threads = min(2, allowed_cpus()) if source.is_pretrained else 1
    reference = Reference(DeployedModel(module.deployed().with_job(threads=threads)))
    probes, notes = _probes(reference, sample), list[str]()
    while True:
        axes = [axis for group in probes for axis in group]
        trace = partial(
            source.export, open_axes={name: [i for n, i in axes if n == name] for name, _ in axes}
        )
        try:
            export = trace(sample.feeds)
        except LayerlagError as error:
            if not probes:
                raise LayerlagError(f"{source.name}: {error}") from None
            fixed = _next_to_fix(probes, "torch can't export it as a dynamic axis")
        else:
            export = replace(export, graph=replace(export.graph, inputs=_input_specs(sample, axes)))
            guards = SizeGuards(export, sample, [*probes], trace)
            try:
                model = _running(guards.graph(), sample, files)
            except CannotRun as error:
                if not probes:
                    raise LayerlagError(
                        f"{source.name} was not optimized: torch exports it as an ONNX graph that doesn't "
                        f"run ({error}). The module itself is not at fault."
                    ) from None
                fixed = _next_to_fix(probes, f"{files.engine} can't run the export if that axis is dynamic")
            else:
                with model:
                    fixed, sizes = _check_axes(model, reference, guards, probes)
                if not fixed:
                    return Export(model.graph, [*notes, *guards.notes()], reference, sizes)
        for ((name, axis), *_), reason in fixed.items():
            notes.append(f"Axis {axis} of {name} is fixed at {sample.feeds[name].shape[axis]}: {reason}.")
        probes = {group: inputs for group, inputs in probes.items() if group not in fixed}


def _next_to_fix(probes: _Probes, reason: str) -> dict[_Axes, str]:
    """All axes but the first group, which is usually the batch. That is fixed only if it is the last left."""
    return dict.fromkeys([*probes][1:] or [*probes], reason)


def _running(graph: Graph, sample: Sample, files: ModelFiles) -> OnnxModel:
    """The export, loaded and run once. Raises CannotRun.

    An engine may need a constant where the trace computes one from fixed lengths, as OpenCV does for the
    indices of a Gather. So after a failure, that arithmetic is folded and the export is tried again.
    """

    def load(graph: Graph) -> OnnxModel:
        graph = with_constants_folded(graph)
        model = files.with_interface(interface_for(graph, sample.feeds)).load(graph)
        try:
            model.outputs(sample.feeds)
        except CannotRun:
            model.unload()
            raise
        return model

    try:
        return load(graph)
    except CannotRun as error:
        with suppress(LayerlagError):  # folding runs the graph in onnxruntime, which may refuse it too
            return load(rewrite("fold-shapes", graph, sample.feeds, host_lanes()))
        raise error from None


def _check_axes(
    export: LoadedModel, reference: Reference, guards: SizeGuards, probes: _Probes
) -> tuple[dict[_Axes, str], list[CheckInput]]:
    """Returns the axes that must be fixed, each with its reason, and the probes that the export takes."""
    fixed, sizes = {}, []
    for group, inputs in probes.items():
        sizes += (taken := [each for each in inputs if _must_agree(export, guards, each)])
        if cause := guards.why_fixed(group):
            fixed[group] = f"the module's code depends on that length at {cause}"
        elif taken and not reference.check(export, taken, _PROBE_TOLERANCE).holds:
            fixed[group] = "the export differs from the module at other lengths"
    return fixed, sizes


def _must_agree(export: LoadedModel, guards: SizeGuards, probe: CheckInput) -> bool:
    """False for a probe that the guards refuse, and for an empty probe that the export can't run."""
    return guards.accepts(probe.feeds) and (probe.kind != "empty" or export.accepts(probe))


def _probes(reference: Reference, sample: Sample) -> _Probes:
    """For each group of axes whose length the module lets vary, inputs at other lengths that it takes."""
    reference.accepted(given_inputs([sample]))
    batch, groups = open_axes([], sample.feeds)
    few = sum(x.size for x in sample.feeds.values()) > _LARGE_INPUT
    found = {
        tuple(axes): reference.first_accepted(other_sizes(_input_specs(sample, axes), sample, few=few))
        for axes in filter(None, (batch, *groups))
    }
    return {axes: some for axes, some in found.items() if any(each.kind != "empty" for each in some)}


def _input_specs(sample: Sample, axes: Sequence[Axis]) -> list[InputSpec]:
    return [
        InputSpec(name, x.dtype, tuple(None if (name, axis) in axes else n for axis, n in enumerate(x.shape)))
        for name, x in sample.feeds.items()
    ]
