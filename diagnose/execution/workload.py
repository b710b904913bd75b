"""`--state` and `--steps`: from each given input, the later calls that are worth a diagnosis."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.stepping import Then, Wiring, count_steps, feeds_at
from layerlag.diagnose.inputs import Sample, Samples
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.errors import LayerlagError

# Where the hardware can't rank the steps, this many of those that meet subnormals are simulated.
_MOST_UNRANKED = 12


def with_later_steps(
    samples: Samples,
    engine: Deployment,
    outputs: Callable[[Feeds], Sequence[str]],
    state: Mapping[str, str],
    steps: int,
    then: Then = None,
) -> Samples:
    """`state` has the output that feeds each input, and `outputs` gives the names of all."""
    first = samples.samples[0].feeds
    wiring = {name: _place(output, name, first, outputs(first)) for name, output in state.items()}
    try:
        chosen = [
            later for sample in samples.samples for later in _steps_of(sample, engine, wiring, steps, then)
        ]
    except CannotRun as error:
        raise LayerlagError(
            f"The state can't be fed back in {engine.engine}: {error}. Check that --state names each output "
            "with the input of its shape."
        ) from None
    notes = ["The state was fed back for one step only. Add --steps N to follow it."] if steps == 1 else []
    if unknown := sum(ops is None for sample in chosen if not sample.step for ops in sample.history):
        notes.append(f"{unknown:,} of the steps meet subnormals and were not counted by the hardware.")
    return replace(samples, samples=chosen, notes=[*samples.notes, *notes])


def _place(output: str, name: str, feeds: Feeds, outputs: Sequence[str]) -> int:
    if name not in feeds:
        raise LayerlagError(
            f"--state {output}={name}: the model has no input {name}. It has {listed(feeds)}."
        )
    if output not in outputs and not output.isdecimal():
        raise LayerlagError(
            f"--state {output}={name}: the model has no output {output}. "
            f"Give {f'one of {listed(outputs)}, or ' if outputs else ''}its place, from 0."
        )
    return outputs.index(output) if output in outputs else int(output)


def _steps_of(sample: Sample, engine: Deployment, wiring: Wiring, steps: int, then: Then) -> Iterator[Sample]:
    counts = engine.call(count_steps, sample.feeds, wiring, steps, then)
    worst = max(range(steps), key=lambda step: counts[step] or 0)
    unranked = [] if counts[worst] else [step for step, ops in enumerate(counts) if ops is None]
    chosen = {0, worst, *unranked[:: -(-len(unranked) // _MOST_UNRANKED) or 1], *unranked[-1:]}
    for step, feeds in engine.call(feeds_at, sample.feeds, wiring, chosen, then).items():
        label = f"step {step} of {sample.source}"
        yield replace(sample, source=label, feeds=dict(feeds), step=step, history=tuple(counts))
