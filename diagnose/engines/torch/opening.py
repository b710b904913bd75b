"""Opens each kind of model that runs as a torch module, together with the way to save a cleaned copy of it.

A cleaned copy has its tiny weights set to zero. The kinds are a module in memory, a weights file with
--module, a .pt2 or TorchScript program with --trust, and a Hugging Face or timm folder.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.engines.live_source import LIVE, ModuleSource
from layerlag.diagnose.engines.module_opening import ModuleRequest, OpenedModule
from layerlag.diagnose.engines.torch.arguments import module_samples, named_arguments
from layerlag.diagnose.engines.torch.live import LiveModule, capture, describe_error
from layerlag.diagnose.engines.torch.loader_convention import for_loaders
from layerlag.diagnose.engines.torch.pretrained import (
    SMALL,
    Pretrained,
    file_keys,
    folder_samples,
    load_pretrained,
)
from layerlag.diagnose.engines.torch.programs import LoadedProgram, Program, load_exported, name_examples
from layerlag.diagnose.engines.torch.snapshot import temporary_values
from layerlag.diagnose.engines.torch.tensors import stored_tensors, tensors_in, unwrap
from layerlag.diagnose.engines.torch.training import Training
from layerlag.diagnose.engines.torch.weights_file import (
    StoredModule,
    build_with_weights,
    check_written_values,
    patch_weights,
    save_module,
)
from layerlag.diagnose.formats import open_model
from layerlag.diagnose.formats.hub import ModelFolder, files_under, other_copies_note, write_folder
from layerlag.diagnose.inputs import Samples, load_samples
from layerlag.diagnose.inputs.media import media_among, quietly
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.report.next_step import NextStep
from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.arrays import as_array
from layerlag.probes.trap.handlers import suspend_probes


def open_module(model: Any, request: ModuleRequest) -> AbstractContextManager[OpenedModule]:
    training = Training(request.optimizer) if request.backward else None
    if isinstance(model, ModelFolder):
        return _open_folder(model, request, training)
    if isinstance(model, torch.nn.Module):
        return _open_in_memory(model, request, training)
    if request.factory is not None:
        return _open_weights_file(model, request.factory, request, training)
    return _open_program(model, request, training)


@contextmanager
def _open_in_memory(module: Any, request: ModuleRequest, training: Training | None) -> Iterator[OpenedModule]:
    with _capture(module, type(unwrap(module)).__name__, request, training) as (source, samples):
        yield OpenedModule(source, samples, save=partial(save_module, module))


@contextmanager
def _open_weights_file(
    path: Path, factory: str, request: ModuleRequest, training: Training | None
) -> Iterator[OpenedModule]:
    step = NextStep("clean", str(path), {"output": f"{path.stem}-clean{path.suffix}", "module": factory})
    with (
        build_with_weights(factory, path) as stored,
        _capture(stored.module, str(path), request, training) as (source, samples),
    ):
        checkpoint = stored.weights.checkpoint
        yield OpenedModule(
            replace(source, format=checkpoint.format, notes=[*stored.notes, *source.notes], cleaning=step),
            samples,
            [checkpoint.path, *checkpoint.companions],
            partial(patch_weights, stored),
            {name: keys[0] for name, keys in stored.keys.items() if keys},
        )


@contextmanager
def _capture(
    module: Any, name: str, request: ModuleRequest, training: Training | None
) -> Iterator[tuple[ModuleSource, Samples]]:
    module = unwrap(module)
    for key, tensor in stored_tensors(module).items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise LayerlagError(f"{name} has no values in {key} yet. Load its weights, or run it once.")
        if tensor.device.type != "cpu":
            raise LayerlagError(f"{name} has {key} on {tensor.device}. Call module.cpu() first.")
    with suspend_probes(), flush_mode(Flush.OFF):
        call, samples = module_samples(module, request.inputs, request.shape, request.image)
    with capture(module, call, samples, name, training) as source:
        yield source, samples


@contextmanager
def _open_program(path: Path, request: ModuleRequest, training: Training | None) -> Iterator[OpenedModule]:
    model = open_model(path)
    checkpoint, file = model.checkpoint, model.checkpoint.path
    # What the program prints must not end up in a JSON report on stdout.
    with redirect_stdout(sys.stderr), flush_mode(Flush.OFF):
        loaded = _load_program(checkpoint, request, bool(training))
        module, samples = Program(loaded), _program_samples(loaded, request)
        keys = {
            first: [name for name, tensor in loaded.tensors.items() if tensor is held]
            for first, held in stored_tensors(module).items()
        }
        call = named_arguments([], [spec.name for spec in loaded.inputs])
        with capture(module, call, samples, str(path), training) as source:
            source = replace(
                source,
                format=checkpoint.format,
                notes=[*model.notes, *loaded.notes, *source.notes],
                cleaning=NextStep("clean", str(path), {"output": f"{file.stem}-clean{file.suffix}"}),
                exports=loaded.exports,
            )
            save = partial(patch_weights, StoredModule(module, model, keys, []))
            yield OpenedModule(source, samples, [file], save)


def _load_program(checkpoint: Checkpoint, request: ModuleRequest, trains: bool) -> LoadedProgram:
    announce(f"Loading {checkpoint.path.name}")
    try:
        with warnings.catch_warnings(action="ignore"):
            if checkpoint.format == "pt2":
                return load_exported(checkpoint)
            # Imported here because that file registers an operator with torch.
            from layerlag.diagnose.engines.torch.torchscript import load_scripted

            return load_scripted(checkpoint, request.inputs, trains)
    except (LayerlagError, MemoryError):
        raise
    except Exception as error:
        raise LayerlagError(
            f"{checkpoint.path} doesn't load in torch {torch.__version__}: {describe_error(error)}. If it "
            "needs custom operators, import their library and call layerlag from Python. Otherwise, save "
            "the file again."
        ) from error


def _program_samples(loaded: LoadedProgram, request: ModuleRequest) -> Samples:
    specs = [
        replace(spec, usual_shape=loaded.example[spec.name].shape) if spec.name in loaded.example else spec
        for spec in loaded.inputs
    ]
    if request.inputs is not None or request.shape is not None:
        inputs = name_examples(request.inputs, [spec.name for spec in specs])
        return load_samples(specs, inputs, request.shape, request.image)
    # A float example of one repeated value, such as zeros, is dropped: it would hide most subnormals.
    example = {
        name: x
        for name, x in loaded.example.items()
        if x.dtype.kind in "biu" or x.size < 2 or (x != x.flat[0]).any()
    }
    samples = load_samples(specs, example or None, None, request.image)
    if not example:
        return samples
    note = f"It ran on the example input stored in the file ({listed(example)}). For real data, add --input."
    labelled = [replace(sample, source="the file's example") for sample in samples.samples]
    return Samples(labelled, synthetic=False, notes=[note, *samples.notes])


@contextmanager
def _open_folder(
    folder: ModelFolder, request: ModuleRequest, training: Training | None
) -> Iterator[OpenedModule]:
    """The module is built by the request's factory if it has one, and otherwise by the folder's library."""
    factory = request.factory
    with ExitStack() as stack:
        stored = stack.enter_context(build_with_weights(factory, folder.weights[0])) if factory else None
        if preprocesses := not stored or _needs_preprocessor(request):
            stack.enter_context(quietly(folder))
        if stored:
            loaded = Pretrained(folder, unwrap(stored.module), "", stored.keys, [])
        else:
            loaded = load_pretrained(folder, widen=request.drop_in)
        if preprocesses:
            call, samples = folder_samples(loaded.module, folder, request)
        else:
            call, samples = module_samples(loaded.module, request.inputs, request.shape, request.image)
        if request.drop_in and not stored and not request.generate:
            call, samples = for_loaders(loaded.module, folder, samples)
        # A library may rename tensors as it loads them. Reports use the names in the files.
        names = {} if stored else _file_names(loaded.keys)
        source = stack.enter_context(
            capture(loaded.module, call, samples, folder.name, training, None if stored else names)
        )
        live = LIVE[source.captured]
        saved = {names.get(name, name): keys[0] for name, keys in loaded.keys.items() if keys}
        source = replace(
            source,
            format=folder.checkpoints[0].format,
            state=source.state if stored else live.tensors().keys() - saved.keys(),
            notes=[*(stored.notes if stored else _loading_notes(loaded, live)), *source.notes],
            cleaning=folder.clean_step().with_options(module=factory),
            exports=not preprocesses,
            is_pretrained=not stored,
        )
        yield OpenedModule(
            source,
            samples,
            list(files_under(folder.path)),
            partial(patch_weights, stored) if stored else None,
            saved,
            partial(_save_folder, loaded, names, stored is None),
        )


def _needs_preprocessor(request: ModuleRequest) -> bool:
    """Whether the request has text, audio or --generate, all of which need the folder's preprocessor."""
    media = media_among(request.inputs, request.text, [])[0]
    return bool(request.generate) or any(item.kind != "image" for item in media)


def _file_names(keys: Mapping[str, list[str]]) -> dict[str, str]:
    """Maps each tensor to its checkpoint key. Omits tensors that share a key, such as a split QKV weight."""
    users = Counter(key for found in keys.values() for key in found)
    return {name: found[0] for name, found in keys.items() if found and users[found[0]] == 1}


def _loading_notes(loaded: Pretrained, live: LiveModule) -> list[str]:
    """Returns notes on the loading. Raises LayerlagError if an output depends on a missing weight."""
    folder, state = loaded.folder, loaded.module.state_dict()
    kind = type(getattr(loaded.module, "pipeline", loaded.module)).__name__
    files = listed(path.relative_to(folder.path) for path in folder.weights)
    notes = [f"It ran in {loaded.precision}. {folder.library} built it as {kind}, from {files}."]
    if missing := {name: state[name] for name in loaded.missing if state[name].is_floating_point()}:
        nans = {name: np.full_like(as_array(tensor), np.nan) for name, tensor in missing.items()}
        before = _output_bytes(live)
        with temporary_values(missing, nans):
            if _output_bytes(live) != before:
                raise LayerlagError(
                    f"{folder.name} has no weights for {listed(missing)}, which {kind} would fill with "
                    "random values, so it was not checked. Give the complete weights, or name the class "
                    "that they were saved from under `architectures` in config.json."
                )
        notes.append(
            f"The folder has no values for {listed(missing)}. The outputs are the same without them."
        )
    return notes


def _output_bytes(live: LiveModule) -> list[bytes]:
    with live.borrow():
        result = live.run(live.input_tensors(live.samples[0].feeds))
        return [as_array(tensor.detach()).tobytes() for tensor in tensors_in(result)]


def _save_folder(
    loaded: Pretrained, names: Mapping[str, str], by_library: bool, thresholds: Mapping[str, float], out: Path
) -> list[str]:
    """Writes the cleaned folder, checks that it gives the module the cleaned values, and returns notes."""
    folder, own_names = loaded.folder, {key: name for name, key in names.items()}
    own = {own_names.get(name, name): level for name, level in thresholds.items()}
    if by_library and (highest := max(own.values(), default=0.0)) > SMALL:
        loaded = replace(loaded, keys=file_keys(loaded.module, folder.tensors(), loaded.missing, highest))
    if made := [name for name in own if not loaded.keys.get(name)]:
        raise LayerlagError(
            f"{out.name} was not written: {made[0]} needs cleaning, and comes from the model's code, not its "
            "files. Call layerlag.diagnose.clean(module, inputs) after loading."
        )
    in_files = {key: own[name] for name in sorted(own, key=own.__getitem__) for key in loaded.keys[name]}
    write_folder(folder, folder.checkpoints, in_files, out)
    copy = folder.copied_to(out)
    if by_library:
        _check_reloaded_values(loaded, load_pretrained(copy), own)
    else:
        check_written_values(loaded.module, loaded.keys, copy.tensors(), own, out)
    return other_copies_note(folder, folder.checkpoints) if own else []


def _check_reloaded_values(loaded: Pretrained, copy: Pretrained, thresholds: Mapping[str, float]) -> None:
    """Raises LayerlagError unless `copy` is `loaded` with the thresholds applied, bit for bit."""
    ours, theirs = loaded.module.state_dict(), copy.module.state_dict()
    levels = {ours[name].data_ptr(): level for name, level in thresholds.items()}
    for name in ours.keys() - {*loaded.missing}:
        expected = as_array(ours[name])
        if level := levels.get(ours[name].data_ptr()):
            expected = floatbits.clamp(expected, level)
        if name not in theirs or as_array(theirs[name]).tobytes() != expected.tobytes():
            raise LayerlagError(
                f"{loaded.folder.name} was not cleaned: {loaded.folder.library} changes {name} as it loads, "
                "so the copy would differ from what was checked. Try one --threshold for all tensors, or "
                "call layerlag.diagnose.clean(module, inputs) and save_pretrained."
            )
