"""Exports a torch module to ONNX, and makes dynamic ("open") each axis on which the export stays correct.

The module is traced on the sample, the user's first input. A probe is an input of another size, on which the
export is compared with the module. Guards are added nodes that refuse the sizes where the two would differ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.live_source import ModuleSource
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.registry import load_engine
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.experiments.agreement import SAME_ARITHMETIC, Reference
from layerlag.diagnose.experiments.check_inputs import Axis, CheckInput, given_inputs, open_axes, other_sizes
from layerlag.diagnose.experiments.loaded_model import (
    DeployedModel,
    LoadedModel,
    ModelFiles,
    keeps_a_state,
)
from layerlag.diagnose.inputs import Sample
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import InputSpec
from layerlag.diagnose.optimizing.constant_folding import with_constants_folded
from layerlag.diagnose.optimizing.interface import interface_for
from layerlag.diagnose.optimizing.size_guards import SizeGuards
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.cpu import allowed_cpus

# A module takes long to run on an input of more values than this, so it is tried at fewer sizes.
_LARGE_INPUT = 100_000
# Errors are relative to each output's largest value, not to each element. This test seldom fails, which
# saves time: a failure reruns the module to see whether rounding explains it. The written file is later
# checked element by element, on the same probes.
_PROBE_TOLERANCE = replace(SAME_ARITHMETIC, relative_to_largest=True)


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
            source.export,
            open_axes={name: [i for n, i in axes if n == name] for name, _ in axes},
            keeps_resize=not load_engine(files.engine).gathers_computed_indices,
        )
        try:
            export = trace(sample.feeds)
        except LayerlagError as error:
            if not probes:
                raise LayerlagError(f"{source.name}: {error}") from None
            fixed = dict.fromkeys([*probes][1:] or [*probes], "torch can't export it as a dynamic axis")
        else:
            export = replace(export, graph=replace(export.graph, inputs=_input_specs(sample, axes)))
            guards = SizeGuards(export, sample, [*probes], trace)
            graph, fixed, sizes = with_constants_folded(guards.graph()), {}, []
            with files.with_interface(interface_for(graph, sample.feeds)).load(graph) as model:
                _check_runs(model, sample, source.name)
                for group, inputs in probes.items():
                    taken = [each for each in inputs if _must_agree(model, guards, each)]
                    sizes += taken
                    if cause := guards.why_fixed(group):
                        fixed[group] = f"the module's code depends on that length at {cause}"
                    elif taken and not reference.check(model, taken, _PROBE_TOLERANCE).holds:
                        fixed[group] = "the export differs from the module at other lengths"
            if not fixed:
                return Export(graph, [*notes, *guards.notes()], reference, sizes)
        for ((name, axis), *_), reason in fixed.items():
            notes.append(f"Axis {axis} of {name} is fixed at {sample.feeds[name].shape[axis]}: {reason}.")
        probes = {group: inputs for group, inputs in probes.items() if group not in fixed}


def _check_runs(export: LoadedModel, sample: Sample, name: str) -> None:
    try:
        export.outputs(sample.feeds)
    except CannotRun as error:
        raise LayerlagError(
            f"{name} was not optimized: torch exports it as an ONNX graph that doesn't run ({error}). "
            "The module itself is not at fault."
        ) from None


def _must_agree(export: LoadedModel, guards: SizeGuards, probe: CheckInput) -> bool:
    """False for a probe that the guards refuse, and for an empty probe that the export can't run."""
    return guards.accepts(probe.feeds) and (probe.kind != "empty" or export.accepts(probe))


def _probes(reference: Reference, sample: Sample) -> dict[tuple[Axis, ...], list[CheckInput]]:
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
