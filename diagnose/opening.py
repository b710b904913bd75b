"""Turns what a user gives to a command (a file, a folder, a hub name or a torch module) into a `Source`.

A source describes a model in a form that can be sent to a worker process, which opens it. A hub name is a
model's name on Hugging Face, and a model folder is a folder in that format, with a config.json.

If a model file, such as an ONNX export, lies in a model folder, that folder's tokenizer or preprocessor turns
the user's texts, pictures and recordings into its inputs.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from layerlag.diagnose.base.libraries import import_optional
from layerlag.diagnose.engines.module_opening import (
    ModuleRequest,
    SaveFile,
    SaveFolder,
    is_module,
    open_module,
)
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, call_in_engine
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.formats.hub import (
    ModelFolder,
    check_is_one_model,
    files_under,
    folder_around,
    model_folder,
    other_copies_note,
    write_folder,
)
from layerlag.diagnose.formats.hub_download import fetch, is_hub_name
from layerlag.diagnose.formats.identify import files_in, is_folder
from layerlag.diagnose.formats.locating import locate
from layerlag.diagnose.formats.registry import is_named_like_a_model
from layerlag.diagnose.formats.source import FileSource, Source, file_source
from layerlag.diagnose.inputs import ImageOptions, Samples, load_samples
from layerlag.diagnose.inputs.implied import with_implied_inputs
from layerlag.diagnose.inputs.media import KINDS, Preprocessor, media_among, mixed_kinds, quietly
from layerlag.diagnose.model.network import Model
from layerlag.diagnose.model.values import InputSpec
from layerlag.diagnose.report.next_step import NextStep
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.trap.counter import why_cannot_trap


@dataclass(frozen=True)
class OpenedSource:
    source: Source
    options: Options  # in a form that can be sent to a worker process
    files: Sequence[Path]  # the other files that the command reads, besides the source's
    # These two are only for a torch module, whose source is a temporary copy of its weights. `save`, if set,
    # writes the user's weights to a file with tiny values zeroed. `saved_names` maps a tensor's name in the
    # module to its name in the user's files.
    save: SaveFile | None = None
    saved_names: Mapping[str, str] = field(default_factory=dict)
    # These two are set if the user gave a folder. `save_folder` writes a copy of it with tiny values zeroed.
    folder: ModelFolder | None = None
    save_folder: SaveFolder | None = None


@dataclass(frozen=True)
class Request:
    """How to open the model, and the options to run it with."""

    graph: str | PathLike[str] | None
    module: str | None  # FILE:FACTORY, a function that builds a torch module for the weights
    options: Options

    def open(self, model: Any) -> AbstractContextManager[OpenedSource]:
        return open_source(model, self.graph, self.module, self.options)


def open_source(
    model: Any, graph: str | PathLike[str] | None, factory: str | None, options: Options
) -> AbstractContextManager[OpenedSource]:
    """Open `model`. `factory` is the value of --module. If it is set, `model` holds the weights."""
    if is_module(model):
        _check_needs_no_folder(type(model).__name__, options)
        return _open_in_torch(model, None, options)
    name = file_source(model, graph).name
    prefers_onnx = bool(options.deployed) and not ("torch" in options.deployed or factory or options.drop_in)
    path = fetch(name, prefers_onnx) if is_hub_name(name) else Path(model)
    if factory is None and not graph:
        check_is_one_model(path, name)
    folder = None if graph else model_folder(path, name)
    # The only weights in an exported sentence-transformers folder are those of its later stages.
    is_export = folder and folder.graphs() and all(path.parent != folder.parts[0] for path in folder.weights)
    if folder and folder.weights and not (is_export or (prefers_onnx and folder.graphs())):
        return _open_in_torch(folder, factory, options)
    if factory is not None or (options.trust and not (folder or graph) and _is_torch_program(path)):
        _check_needs_no_folder(name, options)
        return _open_in_torch(path, factory, options)
    return nullcontext(_open_file(path, graph, name, folder, options))


def _is_torch_program(path: Path) -> bool:
    weights = locate(path).weights
    return weights is not None and weights.format.is_program


def _check_needs_no_folder(name: str, options: Options) -> None:
    if options.text or options.generate:
        raise LayerlagError(
            f"{'--text' if options.text else '--generate'} needs a model folder with its config.json and "
            f"tokenizer, and {name} is not in one. Give such a folder, or arrays with --input."
        )


def _trains(options: Options) -> bool:
    return options.backward or options.optimizer is not None


@contextmanager
def _open_in_torch(model: Any, factory: str | None, options: Options) -> Iterator[OpenedSource]:
    folder = model if isinstance(model, ModelFolder) else None
    import_optional("torch", "PyTorch", "hf" if folder else "torch")
    _check_torch_only_options(options)
    request = ModuleRequest(
        factory=factory,
        inputs=options.inputs,
        shape=options.shape,
        image=options.image,
        text=options.text,
        generate=options.generate,
        backward=_trains(options),
        optimizer=options.optimizer,
        drop_in=options.drop_in,
    )
    with open_module(model, request) as module:
        # The options go to a worker process, but the optimiser stays in this one, with the module.
        sent = replace(_with_samples(options, module.samples), backward=request.backward, optimizer=None)
        files = [*module.files, *options.files_read()]
        yield OpenedSource(
            module.source, sent, files, module.save, module.saved_names, folder, module.save_folder
        )


def _check_torch_only_options(options: Options) -> None:
    """Refuse --backward and --generate with an engine other than torch, or on a host that can't count them.

    For a torch module, both are counted only by trapping the CPU's floating-point exceptions, which needs
    x86-64 Linux. They can't be simulated, since its ONNX export has no backward pass and no generation loop.
    """
    if _trains(options):
        if options.export or set(options.all_engines) - {"torch"}:
            raise LayerlagError("--backward runs only in torch. Leave out --export and other engines.")
        if reason := why_cannot_trap():
            raise LayerlagError(f"--backward can't count here: {reason}. Run it on x86-64 Linux.")
    if options.generate:
        if _trains(options) or options.fed_back or options.export or set(options.deployed) - {"torch"}:
            raise LayerlagError(
                "--generate runs only in torch. Leave out --backward, --state, --export and --deploy."
            )
        if reason := why_cannot_trap():
            raise LayerlagError(
                f"--generate can't count here: {reason}. Leave it out, or run on x86-64 Linux."
            )


def _open_file(
    path: Path, graph: str | PathLike[str] | None, name: str, folder: ModelFolder | None, options: Options
) -> OpenedSource:
    """Open a model that runs from its file and not as a torch module. The file may be in a model folder."""
    if _trains(options):
        raise LayerlagError(
            f"--backward needs a PyTorch module, and {name} is a file. "
            "Name its module with --module, or leave --backward out."
        )
    if folder and folder.graphs():
        return _open_graph_in(folder, folder.graph(), options)
    # This uses os.path.isfile because Path.is_file raises an error if the name is too long.
    if not graph and os.path.isfile(path) and (around := folder_around(path, name)):  # noqa: PTH113
        return replace(_open_graph_in(around, path, options), folder=None, save_folder=None)
    if folder and (folder.path / "adapter_config.json").exists():
        raise LayerlagError(f"{name} holds only a PEFT adapter. Merge it (merge_and_unload) and save that.")
    if folder and not any(is_named_like_a_model(file, loosely=True) for file in files_in(path)):
        raise LayerlagError(f"{name} has a config and no weights. Download its model.safetensors into it.")
    source = file_source(path, graph)
    runs_from_folder = is_folder(path) and not graph and _has_engine_only_format(path)
    if runs_from_folder and folder:
        return _open_graph_in(folder, source.open().checkpoint.path, options)
    if options.text or options.generate:
        source.open()  # a missing or damaged file is the likelier fault, so report that first
        _check_needs_no_folder(name, options)
    if not runs_from_folder:
        return OpenedSource(source, options, options.files_read())
    folder = ModelFolder(path, name, "transformers", {})  # it has no config, and so no tokenizer
    files, save = [*files_in(path), *options.files_read()], partial(save_folder, folder, source.open())
    return OpenedSource(source, options, files, folder=folder, save_folder=save)


def _has_engine_only_format(folder: Path) -> bool:
    """Whether the folder holds a TFLite, OpenVINO or ncnn model."""
    weights = locate(folder).weights
    return weights is not None and bool(weights.format.text_suffix or weights.format.name == "tflite")


def _open_graph_in(folder: ModelFolder, file: Path, options: Options) -> OpenedSource:
    model = (source := _graph_source(folder, file)).open()
    return OpenedSource(
        source,
        _with_preprocessed_inputs(options, folder, source, model),
        [*files_under(folder.path), *options.files_read()],
        folder=folder,
        save_folder=partial(save_folder, folder, model),
    )


@dataclass(frozen=True)
class _GraphInFolder(FileSource):
    """A model file in a folder. Reports show the folder or hub name that the user typed, not the file."""

    typed: str = ""
    cleaning: NextStep | None = None  # the `layerlag clean` command to suggest, if it is for the whole folder
    notes: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.typed

    def open(self) -> Model:
        model = super().open()
        return replace(model, notes=[*self.notes, *model.notes])

    def clean_step(self, weights: Path) -> NextStep:
        return self.cleaning or FileSource(Path(self.typed)).clean_step(weights)


def _graph_source(folder: ModelFolder, file: Path) -> FileSource:
    source = _GraphInFolder(file, typed=folder.name)
    if folder.name.endswith(file.name):
        return source
    note = f"The folder's {file.relative_to(folder.path)} was run. For another file, give its path."
    return replace(source, cleaning=folder.clean_step(), notes=[note])


def _with_preprocessed_inputs(
    options: Options, folder: ModelFolder, source: FileSource, model: Model
) -> Options:
    """Returns the options with their texts, pictures and recordings turned into the model's arrays."""
    if not model.network and (options.text or options.generate):
        raise LayerlagError(f"{folder.name} holds weights and no graph. Give its folder, {folder.path}.")
    samples = _preprocessed_samples(folder, model.network.inputs, options) if model.network else None
    if samples and options.generate:
        samples = call_in_engine(DEFAULT_ENGINE, _generation_samples, source, _with_samples(options, samples))
    return _with_samples(options, samples) if samples else options


def _with_samples(options: Options, samples: Samples) -> Options:
    """Returns the options with loaded samples in place of the options that described the inputs."""
    return replace(options, inputs=samples, shape=None, image=ImageOptions())


def _preprocessed_samples(
    folder: ModelFolder, specs: Sequence[InputSpec], options: Options
) -> Samples | None:
    """Run the folder's preprocessor on the inputs.

    Returns None if the inputs are to be loaded without it, as they are for a model that is not in a folder.
    """
    preprocessor, names = Preprocessor(folder, pads_left=bool(options.generate)), [s.name for s in specs]
    kinds = list(dict.fromkeys(KINDS[name] for name in names if name in KINDS))
    media, others = media_among(options.inputs, options.text, preprocessor.notes)
    has_raw_inputs = others or options.shape or options.image != ImageOptions()
    can_preprocess = kinds and all(map(preprocessor.has, kinds)) and find_spec("transformers")
    if (
        all(item.kind == "image" for item in media)
        and not options.generate
        and (has_raw_inputs or not can_preprocess)
    ):
        return None
    if has_raw_inputs:
        raise mixed_kinds(others)
    with quietly(folder):
        made = preprocessor.samples(media, kinds, kinds)
    samples, notes = [], list(made.notes)
    for sample in made.samples:
        feeds, made_up = with_implied_inputs(folder, specs, sample.feeds)
        fitted = load_samples(specs, feeds)
        samples += [replace(item, source=sample.source, conversions={}) for item in fitted.samples]
        notes += [*made_up, *fitted.notes]
    return Samples(samples, made.synthetic, list(dict.fromkeys(notes)))


def _generation_samples(source: FileSource, options: Options) -> Samples:
    from layerlag.diagnose.execution.opened_model import with_cached_steps  # imports onnxruntime

    return with_cached_steps(source, options)


def save_folder(folder: ModelFolder, model: Model, thresholds: Mapping[str, float], out: Path) -> list[str]:
    write_folder(folder, [model.checkpoint], thresholds, out)
    return other_copies_note(folder, [model.checkpoint]) if thresholds else []
