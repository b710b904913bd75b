"""Calls a model repeatedly for `--state` or `--generate`, and counts or times each step (each call).

The worst step has the most stalls, which are instructions that take an Intel CPU's slow path on a subnormal.
The CPU counts them by trapping each one. A state is an input that is fed from the previous call's output.
This code may run in the user's own process, so it imports no engine (runtime) such as onnxruntime.
"""

import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from layerlag.diagnose.base.progress import tracked
from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import CannotRun, Instance
from layerlag.diagnose.engines.runner import CpuRunner, can_trap
from layerlag.diagnose.inputs import Sample, Samples
from layerlag.diagnose.inputs.samples import Feedback
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flush, flush_mode

# Some steps meet subnormals but are not counted. If no counted step stalls, about this many are diagnosed.
_MOST_UNRANKED = 12
# Counting one stall costs one trap. These are a rough budget for all the steps, and the limit for one step.
_MOST_TRAPS, _MOST_IN_A_STEP = 5_000_000, 500_000
# For timing, the whole sequence of steps is repeated until it reaches one of these limits.
_MOST_REPEATS, _MOST_SECONDS = 5, 1.0


def next_token(logits: int, feeds: Feeds, outputs: Sequence[np.ndarray]) -> Feeds:
    tokens = outputs[logits][:, -1].argmax(axis=-1)[:, None]
    following: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "input_ids": lambda _: tokens,
        "attention_mask": lambda mask: np.pad(mask, [(0, 0), (0, 1)], constant_values=1),
        "position_ids": lambda places: places[..., -1:] + 1,
        "token_type_ids": lambda types: types[:, -1:],
        "use_cache_branch": np.ones_like,
    }
    return {name: np.array(following[name](x), x.dtype) for name, x in feeds.items() if name in following}


def with_later_steps(
    samples: Samples,
    engine: Deployment,
    outputs: Callable[[Feeds], Sequence[str]],
    state: Mapping[str, str],
    steps: int,
    next_inputs: Callable[[Feeds, Sequence[np.ndarray]], Feeds] | None = None,
) -> Samples:
    """Replaces each sample (one set of inputs) by the inputs of its first and worst calls.

    If no counted call stalls, the inputs of some uncounted calls that meet subnormals are included.

    `state` maps each input to the output that feeds it, and `outputs` gives the names of all outputs.
    """
    first = samples.samples[0].feeds
    wiring = {name: _output_position(output, name, first, outputs(first)) for name, output in state.items()}
    chosen: list[Sample] = []
    try:
        for sample in samples.samples:
            chosen += _steps_of(sample, engine, Feedback(sample.feeds, steps, wiring, next_inputs))
    except CannotRun as error:
        raise LayerlagError(
            f"The state can't be fed back in {engine.engine}: {error}. Check that --state names each output "
            "with the input of its shape."
        ) from None
    notes = ["Only one call was made. To feed the state back, add --steps N."] if steps == 1 else []
    if unknown := sum(ops is None for sample in chosen if not sample.step for ops in sample.history):
        notes.append(
            f"{unknown:,} of the steps meet subnormals but have no hardware count, so the worst step may "
            "be among them."
        )
    return replace(samples, samples=chosen, notes=[*samples.notes, *notes])


def _output_position(output: str, name: str, feeds: Feeds, outputs: Sequence[str]) -> int:
    if name not in feeds:
        raise LayerlagError(
            f"--state {output}={name}: the model has no input {name}. It has {listed(feeds)}."
        )
    if output not in outputs and not output.isdecimal():
        raise LayerlagError(
            f"--state {output}={name}: the model has no output {output}. "
            f"Give {f'one of {listed(outputs)}, or ' if outputs else ''}its position, from 0."
        )
    return outputs.index(output) if output in outputs else int(output)


def _steps_of(sample: Sample, engine: Deployment, feedback: Feedback) -> Iterator[Sample]:
    counts = engine.call(_count_steps, sample.feeds, feedback)
    worst = max(range(feedback.steps), key=lambda step: counts[step] or 0)
    unranked = [] if counts[worst] else [step for step, ops in enumerate(counts) if ops is None]
    chosen = {0, worst, *unranked[:: -(-len(unranked) // _MOST_UNRANKED) or 1], *unranked[-1:]}
    for step, feeds in engine.call(_feeds_at, sample.feeds, feedback, chosen).items():
        label = f"step {step} of {sample.source}"
        yield replace(
            sample, source=label, feeds=dict(feeds), step=step, history=tuple(counts), feedback=feedback
        )


def _count_steps(instance: Instance, _feeds: Feeds, feedback: Feedback) -> list[int | None]:
    """The stalls of each step, or None for a step that meets subnormals but was not counted."""
    counts: list[int | None] = []
    traps, due = _MOST_TRAPS, 0
    for step, (given, runner, _) in enumerate(_calls(instance, feedback)):
        if can_trap() and step >= due:
            counted = runner.count(_MOST_IN_A_STEP, _MOST_IN_A_STEP)
            counts.append(None if counted.capped and not counted.total else counted.total)
            cost = counted.total + counted.free
            traps = max(traps - cost, _MOST_IN_A_STEP)
            # Skip enough steps that the remaining traps last to the end, if each count costs this much.
            due = step + math.ceil((feedback.steps - step) * cost / traps)
        else:
            counts.append(None if runner.flags() else 0)
        if (trapped := counts[-1]) is not None:
            counts[-1] = trapped + instance.count_untrapped(given)
    return counts


def _feeds_at(
    instance: Instance, _feeds: Feeds, feedback: Feedback, steps: Collection[int]
) -> dict[int, Feeds]:
    calls = enumerate(_calls(instance, replace(feedback, steps=max(steps) + 1)))
    return {step: given for step, (given, *_) in calls if step in steps}


def _calls(
    instance: Instance, feedback: Feedback, flush: bool = False
) -> Iterator[tuple[Feeds, CpuRunner, float]]:
    """Makes each call, and yields its inputs, a runner that can repeat it, and the seconds that it took."""
    feeds, wiring, next_inputs = feedback.first, feedback.wiring, feedback.next_inputs
    for step in tracked(range(feedback.steps), "Feeding the state back"):
        runner = CpuRunner.of(instance, feeds, flush)
        try:
            seconds = runner.run()
            outputs = runner.outputs()
            state = {name: np.array(outputs[place], feeds[name].dtype) for name, place in wiring.items()}
        except IndexError:
            raise CannotRun(f"it has only {len(outputs)} outputs, numbered from 0") from None
        except CannotRun as error:
            raise CannotRun(f"step {step} failed ({error})") from None
        yield feeds, runner, seconds
        feeds = {**feeds, **state, **(next_inputs(feeds, outputs) if next_inputs else {})}


def time_fed_back_calls(instance: Instance, feeds: Feeds, feedback: Feedback, flush: bool) -> list[float]:
    instance.infer(feeds)  # the first run after a load is slow
    return _medians(lambda: [seconds for *_, seconds in _calls(instance, feedback, flush)])


def time_calls_of_one_run(instance: Instance, feeds: Feeds, flush: bool) -> list[float]:
    with flush_mode(Flush.ON if flush else Flush.OFF):
        return _medians(lambda: instance.time_calls(feeds))


def _medians(time_sequence: Callable[[], Sequence[float]]) -> list[float]:
    """Each step's median time over the repeats of the sequence."""
    repeats = [time_sequence()]
    while len(repeats) < _MOST_REPEATS and sum(map(sum, repeats)) < _MOST_SECONDS:
        repeats.append(time_sequence())
    return [statistics.median(times) for times in zip(*repeats, strict=True)]
