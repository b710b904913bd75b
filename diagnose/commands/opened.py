"""A model that a command has opened."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.formats.hub.layout import ModelFolder
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import ImageOptions, Samples


@dataclass(frozen=True)
class Opened:
    source: Source
    options: Options  # as the worker takes them
    files: Sequence[Path]  # that the command reads, apart from the source's own
    # Where the source is only a copy: writes these thresholds to a path, in the user's own form.
    save: Callable[[Mapping[str, float], Path | None], list[Path]] | None = None
    # The names that tensors have in that file, where they differ.
    saved_names: Mapping[str, str] = field(default_factory=dict)
    # Where the user gave a model folder: that, and what writes its cleaned copy and returns notes on it.
    folder: ModelFolder | None = None
    save_folder: Callable[[Mapping[str, float], Path], list[str]] | None = None


def running_on(samples: Samples, options: Options) -> Options:
    """With the inputs made, and without what stays in the calling process."""
    return replace(
        options, inputs=samples, shape=None, image=ImageOptions(), backward=trains(options), optimizer=None
    )


def trains(options: Options) -> bool:
    return options.backward or options.optimizer is not None
