"""What a command is given, as a source: a file, a live torch module, or a factory with its weights file."""

import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.formats.source import Source, file_source
from layerlag.diagnose.inputs import ImageOptions
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.trap.tally import obstacle


@dataclass(frozen=True)
class Opened:
    source: Source
    options: Options  # as the worker takes them
    files: Sequence[Path]  # that the command reads, apart from the source's own
    # Where the source is only a copy: writes these thresholds to a path, in the user's own form.
    save: Callable[[Mapping[str, float], Path | None], list[Path]] | None = None
    # The names that tensors have in that file, where they differ.
    saved_names: Mapping[str, str] = field(default_factory=dict)


def is_module(model: object) -> bool:
    """Whether this is a live torch module. Never imports torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


@contextmanager
def opening(
    model: Any, graph: str | PathLike[str] | None, factory: str | None, options: Options
) -> Iterator[Opened]:
    """With a `factory`, `model` is its weights file."""
    trains = options.backward or options.optimizer is not None
    if factory is None and not is_module(model):
        if trains:
            raise LayerlagError(
                f"--backward needs a PyTorch module, and {file_source(model, graph).name} is a file. "
                "Name its module with --module, or leave --backward out."
            )
        yield Opened(file_source(model, graph), options, options.files_read())
        return
    from layerlag.diagnose.engines.torch.engine import require_torch

    require_torch()
    from layerlag.diagnose.engines.torch.capture import capturing
    from layerlag.diagnose.engines.torch.saving import patch_weights, save_module
    from layerlag.diagnose.engines.torch.source import ModuleSource
    from layerlag.diagnose.engines.torch.stored import stored_module
    from layerlag.diagnose.engines.torch.training import Training

    if trains:
        _check_can_train(ModuleSource.engine, options)
    training = Training(options.optimizer) if trains else None
    given = options.inputs, options.shape, options.image
    if factory is None:
        with capturing(model, *given, None, training) as (source, samples):
            sent = _on(samples, options, trains)
            if options.deployed:
                source = replace(source, cure=f"{source.cure.removesuffix(')')}, deploy={options.deploy!r})")
            yield Opened(source, sent, options.files_read(), partial(save_module, model))
        return
    path = Path(model)
    words = ["layerlag", "clean", str(path), "-o", f"{path.stem}-clean{path.suffix}", "--module", factory]
    with (
        stored_module(factory, path) as stored,
        capturing(stored.module, *given, str(path), training) as (source, samples),
    ):
        checkpoint = stored.weights.checkpoint
        cure = f"{shlex.join(words)} {options.input_flags()}".strip()
        yield Opened(
            replace(source, format=checkpoint.format, notes=[*stored.notes, *source.notes], cure=cure),
            _on(samples, options, trains),
            [checkpoint.path, *checkpoint.companions, *options.files_read()],
            partial(patch_weights, stored),
            {name: keys[0] for name, keys in stored.keys.items() if keys},
        )


def _on(samples: Any, options: Options, trains: bool) -> Options:
    return replace(options, inputs=samples, shape=None, image=ImageOptions(), backward=trains, optimizer=None)


def _check_can_train(engine: str, options: Options) -> None:
    """An export has no backward pass, so only the module's own engine will do, and only under the trap."""
    if options.export or set(options.all_engines) - {engine}:
        raise LayerlagError(f"--backward runs only in {engine}. Leave out --export and other engines.")
    if reason := obstacle():
        raise LayerlagError(f"--backward can't count here: {reason}. Run it on x86-64 Linux.")
