"""Advice for a torch module: changes that are timed in torch itself, and exports to other engines.

An engine is a library that runs models, and a variant is one change to try. Parts of this file run in the
user's process (the caller), which holds the module, so no engine is imported at the top level.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import psutil

from layerlag.diagnose.advice.observations import (
    KINDS,
    affords_full_check,
    checking_remark,
    describe_result,
    experiment_of,
    flushing_remark,
    gain_hidden_by_subnormals,
)
from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.base.wording import VALUE_SIZE, duration, on_threads, times
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.live_source import ModuleSource
from layerlag.diagnose.engines.protocol import CannotRun, Instance, Profile, Variant
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, is_installed, load_engine
from layerlag.diagnose.engines.worker import call_in_caller, run_in_worker
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.experiments.agreement import SAME_ARITHMETIC, Tolerance, require_agreement
from layerlag.diagnose.experiments.loaded_model import LocalModel, ModelFiles
from layerlag.diagnose.experiments.timing import Budget, Flushing, compare_for_advice
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Sample
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.explanation import Experiment
from layerlag.diagnose.report.next_step import NextStep
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.timing import LEAST_GAIN

_OTHER_ENGINES = (DEFAULT_ENGINE, "openvino", "opencv")
# These changes must gain more than others. Most convolutions gain a little from channels_last, and another
# engine means a new dependency and an export to keep up to date.
_LEAST_GAINS = {"memory-format": 1.25, "faster-engine": 1.3}
# The operators that have kernels for channels_last, and the fraction of the time that they must take for that
# layout to be tried.
_SPATIAL = re.compile(r"conv|pool|upsample|resize|(batch|group|instance)_?norm", re.IGNORECASE)
_LEAST_SPATIAL_SHARE = 0.25
# A run that takes less than this is mostly Python's overhead, so by default no other engine is tried.
_SHORTEST_SECONDS = 5e-4
# A layer is named in a finding if it accounts for this fraction of the time saved.
_NAMED_SHARE = 0.02
# Few models have these faults, so their fixes are tried on runs of up to 10 times `_Limits.run_seconds`.
_RARE_FAULTS = ("slow-dtype", "pruning-mask", "sparse-storage")


@dataclass(frozen=True)
class _Limits:
    run_seconds: float  # on a model whose run takes longer, only the fixes for _RARE_FAULTS are tried
    added_bytes: float  # the most memory that a trial may add
    least_seconds: float  # for each timing
    most_seconds: float


_QUICK, _THOROUGH = _Limits(0.5, 1 << 30, 0.05, 1.0), _Limits(60.0, math.inf, 1.0, 10.0)


@dataclass(frozen=True, kw_only=True)
class ModuleProfile:
    """What is known about the module's speed before any change is tried."""

    source: Source
    sample: Sample
    seconds: float  # of one run in torch
    spatial_share: float  # the fraction of that time in operators that have kernels for channels_last
    weight_bytes: int
    export_seconds: float | None  # of its export in onnxruntime, if it has one that runs
    flushing: Flushing = Flushing.OFF
    threads: int = 1  # the thread count for the times above, and for timing changes


@dataclass(frozen=True)
class ModuleAdvice:
    findings: list[Finding] = field(default_factory=list)
    experiments: list[Experiment] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def spatial_share(operators: Mapping[str, str], profile: Profile | None) -> float:
    """The fraction of time in operators with channels_last kernels. `operators` maps layers to types."""
    seconds = profile.seconds if profile else {}
    spatial = sum(seconds.get(layer, 0.0) for layer, op in operators.items() if _SPATIAL.search(op))
    return spatial / (sum(seconds.values()) or 1.0)


def advise_module(module: ModuleProfile, deployment: Deployment, options: Options) -> ModuleAdvice:
    """Times changes to the module, and other engines. Findings are in order of gain, with an engine last."""
    advice = deployment.call(_try_variants, module.sample.feeds, module, options.thorough)
    for engine in _engines_to_try(module, options):
        export = Variant(
            code="faster-engine",
            headline=f"The same model is faster in {engine} than in torch",
            description="The module can be exported to ONNX.",
            change=f"running its export in {engine}",
            fix=f"Export it to ONNX, and run that in {engine}.",
            command=str(_optimize_step(module.source, engine, options)),
            added_bytes=2 * module.weight_bytes,  # the file, and the weights as the engine packs them
        )
        # This process may be the engine's usual worker, so have the caller start a second one for the trial.
        work = partial(run_in_worker, f"second {engine}", _try_export, export, module, engine, options)
        _attempt(export, partial(call_in_caller, work), module, options.thorough, advice)
    return replace(advice, findings=_rank(advice.findings))


def _engines_to_try(module: ModuleProfile, options: Options) -> list[str]:
    if module.export_seconds is None:
        return []
    is_promising = module.seconds > max(LEAST_GAIN * module.export_seconds, _SHORTEST_SECONDS)
    wanted = _OTHER_ENGINES if options.thorough else [*[DEFAULT_ENGINE] * is_promising, *options.deployed]
    return [name for name in _OTHER_ENGINES if name in wanted and is_installed(name)]


def _try_variants(instance: Instance, feeds: Feeds, module: ModuleProfile, thorough: bool) -> ModuleAdvice:
    """Times each change that torch can make to the module. Runs in the caller's process."""

    def compare(variant: Variant) -> Experiment:
        assert variant.load
        instance.reset()  # so that the changed copy starts from the same state
        changed = variant.load()
        changed.threads = instance.threads
        before, after = LocalModel.of(instance), LocalModel.of(changed)
        tolerance = Tolerance(variant.type_error, True) if variant.type_error else SAME_ARITHMETIC
        error = require_agreement(before, after, feeds, tolerance).change
        speedup = compare_for_advice(before, after, feeds, _budget(variant, thorough), module.flushing)
        trial = experiment_of(
            variant.code, variant.change, speedup, error, str(module.source.engine), module.threads
        )
        return (
            replace(trial, layers=_faster_layers(instance, changed, feeds)) if _gains_enough(trial) else trial
        )

    advice = ModuleAdvice()
    for variant in load_engine(str(module.source.engine)).variants(module.source, feeds):
        if variant.code == "memory-format" and module.spatial_share < _LEAST_SPATIAL_SHARE:
            continue
        if variant.load:
            _attempt(variant, partial(compare, variant), module, thorough, advice)
        else:
            advice.notes.append(
                f"Not tried: {variant.change}. For that, load it in Python and diagnose the module."
            )
    return advice


def _optimize_step(source: Source, engine: str, options: Options) -> NextStep:
    """For a model folder, the command writes a folder that ONNX loaders take, and not a bare ONNX file."""
    step = options.optimize_step(source, engine)
    if not (isinstance(source, ModuleSource) and source.is_pretrained and source.cleaning):
        return step
    return step.with_options(output=f"{source.cleaning.options['output'].removesuffix('-clean')}-fast")


def _try_export(export: Variant, module: ModuleProfile, engine: str, options: Options) -> Experiment:
    """Exports, times and checks the module as `optimize` does. Runs in a worker of that engine."""
    from layerlag.diagnose.execution.opened_model import OpenedModel  # these import onnxruntime
    from layerlag.diagnose.optimizing.original import prepare
    from layerlag.diagnose.optimizing.trials import Candidate, Trials

    with scratch_folder() as folder:
        original = prepare(OpenedModel(module.source, engine), module.sample, ModelFiles(engine, folder))
        trials, candidate = Trials(original, [module.sample], options), Candidate(original.graph)
        with original.model, trials.load(candidate) as model:
            agreement = trials.check_first_input(model, SAME_ARITHMETIC).required()
            budget = replace(_budget(export, options.thorough), most_rounds=12)
            speedup = compare_for_advice(
                original.model, model, trials.feeds, budget, module.flushing, threads=module.threads
            )
            gains = speedup.ratio.value >= budget.least_gain
            is_full = affords_full_check(module.seconds, options.thorough)
            if gains and is_full:
                agreement = trials.check(candidate, model, SAME_ARITHMETIC).required()
    trial = experiment_of(export.code, export.change, speedup, agreement.change, engine, module.threads)
    return replace(trial, checked_briefly=gains and not is_full)


def _attempt(
    variant: Variant,
    run: Callable[[], Experiment],
    module: ModuleProfile,
    thorough: bool,
    advice: ModuleAdvice,
) -> None:
    """Adds the experiment and any finding to `advice`, or a note if the trial is skipped or fails."""
    limits = _THOROUGH if thorough else _QUICK
    slowest = limits.run_seconds * (10 if variant.code in _RARE_FAULTS else 1)
    if variant.added_bytes > psutil.virtual_memory().available / 2:
        advice.notes.append(f"Not tried: {variant.change}. There is too little free memory.")
    elif module.seconds > slowest or variant.added_bytes > limits.added_bytes:
        unless = "" if thorough else " without --thorough"
        advice.notes.append(f"Not tried: {variant.change}. The model is too large or slow{unless}.")
    else:
        announce(f"Trying {variant.change}")
        try:
            advice.experiments.append(trial := run())
        except (CannotRun, LayerlagError, MemoryError) as error:
            reason = str(error).rstrip(".") or "out of memory"
            advice.notes.append(f"No advice on {variant.change}. It failed: {reason}.")
        else:
            if _gains_enough(trial):
                advice.findings.append(_finding(variant, trial))
            elif gain_hidden_by_subnormals(trial):
                advice.notes.append(describe_result(trial, "the whole model", on_threads(trial.threads)))


def _budget(variant: Variant, thorough: bool) -> Budget:
    limits = _THOROUGH if thorough else _QUICK
    return Budget(_LEAST_GAINS.get(variant.code, LEAST_GAIN), limits.least_seconds, limits.most_seconds)


def _gains_enough(trial: Experiment) -> bool:
    return (trial.speedup or 0) >= _LEAST_GAINS.get(trial.code, LEAST_GAIN)


def _finding(variant: Variant, trial: Experiment) -> Finding:
    figures = f"{duration(trial.before_seconds)} in torch to {duration(trial.after_seconds)}"
    moved = (
        f"moved by at most {trial.max_error:.1e} of {VALUE_SIZE}" if trial.max_error else "stayed the same"
    )
    return Finding(
        kind=KINDS.get(variant.code, "layout"),
        code=variant.code,
        severity="advice",
        headline=variant.headline,
        message=f"{variant.description} {variant.change[0].upper()}{variant.change[1:]} made the whole model "
        f"{times(trial.speedup or 1)} faster ({figures}, measured {on_threads(trial.threads)}). "
        f"Apart from rounding, each output value {moved}.{checking_remark(trial)}{flushing_remark(trial)}",
        layers=trial.layers,
        fix=variant.fix,
        speedup=trial.speedup,
        command=variant.command,
    )


def _rank(findings: list[Finding]) -> list[Finding]:
    """Sorts by gain, and drops a change whose gain may come from a fault that another change fixes.

    channels_last is kept only if it gains more than a change of data type. The fastest other engine comes
    last, and is kept only if it clearly beats every change within torch.
    """

    def gain(finding: Finding) -> float:
        return finding.speedup or 1.0

    by_type = max((gain(each) for each in findings if each.code == "slow-dtype"), default=1.0)
    engines = [each for each in findings if each.code == "faster-engine"]
    causes = [x for x in findings if x not in engines and (x.code != "memory-format" or gain(x) > by_type)]
    needed = _LEAST_GAINS["faster-engine"] * max(map(gain, causes), default=1.0)
    best = [each for each in sorted(engines, key=gain)[-1:] if gain(each) >= needed]
    return [*sorted(causes, key=gain, reverse=True), *best]


def _faster_layers(original: Instance, changed: Instance, feeds: Feeds) -> list[str]:
    """The layers that the change made faster, with the largest saving first."""
    with flush_mode(Flush.ON):
        for instance in (original, changed):
            instance.observe(feeds)
    before, after = (profile.seconds if (profile := side.profile()) else {} for side in (original, changed))
    saved = {layer: seconds - after.get(layer, 0.0) for layer, seconds in before.items()}
    least = _NAMED_SHARE * sum(seconds for seconds in saved.values() if seconds > 0)
    return sorted((layer for layer in saved if saved[layer] > least), key=lambda layer: -saved[layer])
