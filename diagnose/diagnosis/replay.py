"""Works on single layers: replays them, or exports one with its inputs to attach to a bug report.

A replay times a layer as it is, with flush-to-zero, and with its tiny values zeroed. `diagnose` replays each
affected layer: one with stalls, which are instructions that take the CPU's slow path on a subnormal. The
`replay` command builds one convolution from saved tensors. A step is one operator of a layer.
"""

import io
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.staging import publish, staging
from layerlag.diagnose.base.wording import counted, listed
from layerlag.diagnose.engines import registry
from layerlag.diagnose.engines.onnx_models import case_model, describe_value
from layerlag.diagnose.engines.protocol import LayerCase
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.plan import Plan, check_activation_sizes, has_large_activations, make_plan
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.execution.walk import calls
from layerlag.diagnose.experiments.replays import replay
from layerlag.diagnose.formats import read_array
from layerlag.diagnose.model.graph import Constant, Graph, Node
from layerlag.diagnose.model.values import InputSpec
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import Replay, ReplayReport
from layerlag.diagnose.report.next_step import NextStep
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN
from layerlag.diagnose.subnormals.counted_model import CountedRun, simulate_run
from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.machine import Machine

_SECONDS = 0.4
# The time for all of a model's replays on one engine, divided among the layers by their stalls.
# --thorough takes ten times as long.
_REPLAY_SECONDS = 0.3
TO_SAVE_MEMORY = "because the activations would take too much memory. To include that, add --thorough."


def replay_saved(
    weight: str, activation: str, stride: int, pad: int, groups: int, options: Options, machine: Machine
) -> ReplayReport:
    registry.require(options.engines)
    case = _convolution(weight, activation, stride, pad, groups)
    x, w, target = case.feeds["x"], case.constants["w"], options.target
    graph = Graph(
        [Node(case.name, "Conv", case.node)],
        {"w": Constant(lambda: w)},
        [InputSpec("x", x.dtype, x.shape)],
        ["y"],
        case.opsets,
    )
    plan = make_plan(graph)
    check_activation_sizes(graph, plan.constants, case.feeds)
    counts = simulate_run(plan, case.feeds, target.lanes)
    announce("Replaying")
    gpus, failures = ([], []) if options.engines else registry.gpu_engines()
    engines = list(dict.fromkeys(options.engines)) or [DEFAULT_ENGINE, *gpus]
    replays, notes = replay(case, dict.fromkeys(engines, _SECONDS), options.threshold, optional=gpus)
    if missing := [name for name in options.engines if all(done.engine != name for done in replays)]:
        raise LayerlagError(f"{missing[0]} can't run this convolution. Choose another --engine.")
    finding = Finding(
        kind="subnormal",
        code="subnormal-layer",
        severity="problem" if counts.slowdown(target) >= PROBLEM_SLOWDOWN else "note",
        message=f"The layer has {counted(counts.subnormal_ops, 'subnormal operation')}.",
        layers=[case.name],
        fix="Run `layerlag diagnose` on the whole model to find the stored tensor behind them.",
    )
    return ReplayReport(
        layer=case.name,
        machine=machine,
        target=target,
        subnormal_ops=counts.subnormal_ops,
        projected_slowdown=counts.slowdown(target),
        replays=replays,
        notes=[*failures, *notes],
        findings=[finding] if counts.subnormal_ops else [],
    )


def _convolution(weight: str, activation: str, stride: int, pad: int, groups: int) -> LayerCase:
    w, x = _read_floats(weight), _read_floats(activation)
    if not 3 <= w.ndim <= 5:
        raise LayerlagError(
            f"{weight} has shape {list(w.shape)}. --weight takes [filters, channels, height, width]."
        )
    x = x[None] if x.ndim == w.ndim - 1 else x
    shapes = f"{activation} has shape {list(x.shape)} and {weight} has {list(w.shape)}"
    if x.ndim != w.ndim:
        raise LayerlagError(f"{shapes}. --activation takes [batch, channels, height, width].")
    if x.shape[1] != w.shape[1] * groups or len(w) % groups:
        fitting, spare = divmod(x.shape[1], w.shape[1])
        step = (
            f"Use --groups {fitting}."
            if not spare and len(w) % fitting == 0
            else "Both must have channels second."
        )
        raise LayerlagError(f"{shapes}, so their channels don't match with --groups {groups}. {step}")
    if any(size + 2 * pad < kernel for size, kernel in zip(x.shape[2:], w.shape[2:], strict=True)):
        raise LayerlagError(f"{shapes}, so the filter is larger than the image. Raise --pad.")
    rank = w.ndim - 2
    node = helper.make_node(
        "Conv", ["x", "w"], ["y"], strides=[stride] * rank, pads=[pad] * 2 * rank, group=groups
    )
    name = (
        f"Conv {x.shape[1]}→{len(w)}, {'×'.join(map(str, w.shape[2:]))} on {'×'.join(map(str, x.shape[2:]))}"
    )
    return LayerCase(name, node, {"w": w}, {"x": x})


def _read_floats(spec: str) -> np.ndarray:
    array = read_array(spec)
    if not array.size or not (floatbits.is_float(array.dtype) or array.dtype.kind in "iu"):
        raise LayerlagError(
            f"{spec} holds no real numbers (it is {array.dtype}, {list(array.shape)}). Choose another."
        )
    return np.require(array, np.float32, ["C", "A", "E"])


def replay_affected(
    run: CountedRun, engines: list[str], slowed: bool, options: Options
) -> tuple[dict[str, list[Replay]], list[str]]:
    """Returns each stalling layer's replays, and notes.

    `slowed` says whether subnormals slow this CPU. If not, a CPU engine only compares the outputs of a
    layer's three forms, and doesn't time them, unless --thorough is given or --engine names it.
    """
    gpus, notes = registry.gpu_engines()
    if not gpus and not notes:
        notes.append("No GPU was found, so no layer was rerun on one.")
    timed, engines = [*(engines if slowed or options.thorough else options.engines), *gpus], engines + gpus
    # A layer with several operators is represented by the one with the most stalls.
    worst = {reading.step.layer: reading for reading in sorted(run.affected, key=lambda r: r.count.ops)}
    if wide := [layer for layer, reading in worst.items() if too_wide(run, [reading.step], options)]:
        notes.append(f"layerlag did not rerun {listed(wide, 3)} alone, {TO_SAVE_MEMORY}")
    shares = {r.step: r.count.ops / run.subnormal_ops for layer, r in worst.items() if layer not in wide}
    budget = _REPLAY_SECONDS * (10 if options.thorough else 1)
    optional = set(engines) - {DEFAULT_ENGINE, *options.engines}
    replays = {}
    for call in calls(
        run.engine_plan.leading_to(shares), run.feeds, "Replaying the affected layers", run.results
    ):
        if call.step in shares:
            budgets = {name: budget * shares[call.step] if name in timed else None for name in engines}
            case = run.engine_plan.case(call)
            replays[call.step.layer], left_out = replay(case, budgets, options.threshold, optional)
            notes += left_out
    return replays, notes


def too_wide(run: CountedRun, steps: Iterable[Step], options: Options) -> bool:
    """Whether to skip running these steps again, because their activations take too much memory."""
    return not (options.thorough or options.engines) and has_large_activations(steps, run.values)


def export_layer(run: CountedRun, folder: Path, layer: str | None, target: str | None = None) -> str:
    """Write `layer`, or the one with the most subnormal arithmetic, and return a sentence for the report."""
    if layer is None and not run.affected:
        return "No layer has subnormal arithmetic, so none was exported. Name one with --export-layer."
    plan, step = _step_to_export(run, layer)
    (call,) = (call for call in calls(plan.leading_to([step]), run.feeds, "Exporting") if call.step is step)
    case = plan.case(call)
    model = case_model(case)
    del model.graph.output[:]
    model.graph.output.extend(
        describe_value(name, value, with_shape=True) for name, value in call.outputs.items()
    )
    folder.mkdir(parents=True, exist_ok=True)
    with staging(folder / "layer.onnx") as staged:
        onnx.save(model, staged)
        # np.savez can't be used, since an input named "file" would clash with its own parameter.
        with zipfile.ZipFile(staged.with_name("inputs.npz"), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, value in case.feeds.items():
                np.save(content := io.BytesIO(), value)
                archive.writestr(f"{name}.npy", content.getvalue())
        publish([staged, staged.with_name("inputs.npz")], folder / "layer.onnx", [], force=False)
    options = {"inputs": folder / "inputs.npz", "target": target}
    command = NextStep("diagnose", str(folder / "layer.onnx"), options)
    return f"Exported {step.layer}. To reproduce: {command}"


def _step_to_export(run: CountedRun, layer: str | None) -> tuple[Plan, Step]:
    def belongs(step: Step) -> bool:
        return layer is None or layer in (node.layer for node in (step.node, *step.folded))

    if affected := [item for item in run.affected if belongs(item.step)]:
        return run.engine_plan, max(affected, key=lambda item: item.count.ops).step
    if readings := [reading for reading in run.readings if belongs(reading.step)]:
        return run.plan, max(readings, key=lambda reading: reading.work.flops).step
    raise LayerlagError(f"--export-layer {layer}: no layer of that name ran. `diagnose --all` lists them.")
