"""Calls a loaded model again and again, with some of its outputs fed back to its inputs."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from layerlag.diagnose.base.progress import tracked
from layerlag.diagnose.engines.protocol import CannotRun, Instance
from layerlag.diagnose.engines.runner import CpuRunner, can_trap
from layerlag.diagnose.model.values import Feeds

# For each input that is a state, the place among the outputs of its next value.
Wiring = Mapping[str, int]
# From a call's inputs and outputs, the next values of the other inputs that change.
Then = Callable[[Feeds, Sequence[np.ndarray]], Feeds] | None

_MOST_TRAPS, _MOST_IN_A_STEP = 5_000_000, 500_000


def count_steps(
    instance: Instance, feeds: Feeds, wiring: Wiring, steps: int, then: Then = None
) -> list[int | None]:
    """The stalls of each step. None for one that meets subnormals when no traps can be had or spared."""
    counts: list[int | None] = []
    traps, due = _MOST_TRAPS, 0
    for step, (_, runner) in enumerate(_calls(instance, feeds, wiring, steps, then)):
        if can_trap() and step >= due:
            counted = runner.count(_MOST_IN_A_STEP, _MOST_IN_A_STEP)
            counts.append(None if counted.capped and not counted.total else counted.total)
            cost = counted.total + counted.free
            traps = max(traps - cost, _MOST_IN_A_STEP)
            due = step + math.ceil((steps - step) * cost / traps)
        else:
            counts.append(None if runner.flags() else 0)
    return counts


def feeds_at(
    instance: Instance, feeds: Feeds, wiring: Wiring, steps: Collection[int], then: Then = None
) -> dict[int, Feeds]:
    calls = enumerate(_calls(instance, feeds, wiring, max(steps) + 1, then))
    return {step: given for step, (given, _) in calls if step in steps}


def _calls(
    instance: Instance, feeds: Feeds, wiring: Wiring, steps: int, then: Then
) -> Iterator[tuple[Feeds, CpuRunner]]:
    for step in tracked(range(steps), "Feeding the state back"):
        runner = CpuRunner.of(instance, feeds)
        try:
            runner.run()
            outputs = runner.outputs()
            state = {name: np.array(outputs[place], feeds[name].dtype) for name, place in wiring.items()}
        except IndexError:
            raise CannotRun(f"it has only {len(outputs)} outputs, numbered from 0") from None
        except CannotRun as error:
            raise CannotRun(f"step {step} failed ({error})") from None
        yield feeds, runner
        feeds = {**feeds, **state, **(then(feeds, outputs) if then else {})}
