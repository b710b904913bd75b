"""Hugging Face model folders: their layout, and writing a cleaned copy.

Nothing here loads a model. In a cleaned copy the tiny weights are zero, every file keeps its name, and each
symbolic link is replaced by a real file.
"""

import os
import re
import shutil
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.formats.extents import copy_patched
from layerlag.diagnose.formats.identify import files_in, identify, is_folder
from layerlag.diagnose.formats.reader import read_json
from layerlag.diagnose.formats.registry import is_named_like_a_model
from layerlag.diagnose.formats.source import open_checkpoint
from layerlag.diagnose.formats.validation import companion, damaged
from layerlag.diagnose.model.checkpoint import Checkpoint, Tensor
from layerlag.diagnose.report.next_step import NextStep
from layerlag.kernels.errors import LayerlagError

Library = Literal["transformers", "sentence-transformers", "timm"]

# The names of weights files, in the order in which the libraries look for them.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# The libraries read these files first. When a folder is replaced, they are removed first and written last, so
# that no library can load a half-written folder.
ENTRY_FILES = ("config.json", "modules.json")
# Matches a name from WEIGHTS with a variant in it, such as the "fp16" in model.fp16.safetensors.
_VARIANT = re.compile(r"(?:model|pytorch_model)\.(?:(\w+)\.(?:safetensors|bin)|\w+\.index\.(\w+)\.json)")
_USUAL_GRAPHS = ("onnx/model.onnx", "model.onnx")


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    name: str  # as the user gave it
    library: Library
    config: Mapping[str, Any]
    # The entries of modules.json, which lists the stages of a sentence-transformers model, such as pooling.
    modules: Sequence[Mapping[str, Any]] = ()

    @property
    def parts(self) -> list[Path]:
        """The folder of each entry in `modules`, or just the top folder if there are none.

        The first of these folders holds the config and the tokenizer.
        """
        return list(dict.fromkeys(self.path / entry["path"] for entry in self.modules)) or [self.path]

    @cached_property
    def weights(self) -> list[Path]:
        """The weights file that the library loads from each of `parts`."""
        found = {part: part / name for part in self.parts if (name := weights_name(_names_in(part)))}
        if isinstance(stated := self.config.get("transformers_weights"), str):
            named = companion(self.parts[0] / "config.json", stated, "weights file")
            found = {self.parts[0]: named} | {part: found[part] for part in self.parts[1:] if part in found}
        return list(found.values())

    @property
    def variant(self) -> str | None:
        """The `variant` argument, such as "fp16", that transformers needs to find the weights, or None."""
        is_named = "transformers_weights" in self.config
        return variant_of(self.weights[0].name) if self.weights and not is_named else None

    @cached_property
    def checkpoints(self) -> list[Checkpoint]:
        return [open_checkpoint(path) for path in self.weights]

    def tensors(self) -> dict[str, Tensor]:
        """All tensors of the model, under the names that `self.key` gives them."""
        return {
            self.key(checkpoint, name): tensor
            for checkpoint in self.checkpoints
            for name, tensor in checkpoint.tensors.items()
        }

    def key(self, checkpoint: Checkpoint, name: str) -> str:
        """A tensor's name, prefixed with its folder unless that is `parts[0]`: `2_Dense/linear.weight`."""
        part = checkpoint.path.parent
        return f"{part.relative_to(self.path).as_posix()}/{name}" if part in self.parts[1:] else name

    def settings(self, name: str) -> Mapping[str, Any]:
        return read_json(self.path / name) if os.path.lexists(self.path / name) else {}

    def graphs(self) -> list[str]:
        """The relative paths of the folder's ONNX models."""
        files = [*files_in(self.path), *files_in(self.path / "onnx")]
        return graphs_among([file.relative_to(self.path).as_posix() for file in files])

    def graph(self) -> Path:
        return self.path / chosen_graph(self.name, self.graphs())

    def clean_step(self) -> NextStep:
        """The `layerlag clean` command that a report suggests. It writes NAME-clean, outside this folder."""
        own = self.path.resolve()
        is_snapshot = own.parent.name == "snapshots" and "--" in own.parent.parent.name
        name = f"{own.parent.parent.name.rpartition('--')[2] if is_snapshot else own.name}-clean"
        out = str(own.with_name(name)) if Path.cwd().is_relative_to(own) else name
        return NextStep("clean", self.name, {"output": out})

    def copied_to(self, path: Path) -> "ModelFolder":
        return replace(self, path=path)


def _names_in(folder: Path) -> list[str]:
    """The names in a folder. Broken links are included, so that a damaged download is reported as damaged."""
    return [path.name for path in folder.iterdir()] if is_folder(folder) else []


def variant_of(name: str) -> str | None:
    return match[1] or match[2] if (match := _VARIANT.fullmatch(name)) else None


def weights_name(names: Collection[str]) -> str:
    """The weights file to load among `names`, or "". A variant is used only if there is no plain file."""
    variants = sorted(filter(variant_of, names), key=lambda name: (variant_of(name) != "fp32", name))
    return next((name for name in (*WEIGHTS, *variants) if name in names), "")


def check_is_one_model(path: Path, name: str) -> None:
    """Refuses a diffusers pipeline or a sentence-transformers Router, and names the models inside it."""
    modules = _modules(path / "modules.json") if is_folder(path) else []
    routers = [entry["path"] for entry in modules if str(entry["type"]).endswith((".Router", ".Asym"))]
    if not routers and (not os.path.lexists(path / "model_index.json") or model_folder(path)):
        return
    inside = sorted(filter(is_folder, (path / (routers[0] if routers else "")).iterdir()))
    parts = [part for part in inside if any(map(is_named_like_a_model, files_in(part)))]
    runnable = [part for part in parts if model_folder(part) or any(part.glob("*.onnx"))]
    if not parts or (not routers and any(map(is_named_like_a_model, files_in(path)))):
        return
    kind = "a sentence-transformers Router" if routers else "a diffusers pipeline"
    steps = [f"{name} is {kind}, which has several models."]
    if runnable:
        steps.append(f"Name one of {listed(part.name for part in runnable)}, as in {runnable[0]}.")
    if others := [part for part in parts if part not in runnable]:
        steps.append(
            f"For {listed(part.name for part in others)}, name the part's weights file, and the function "
            "that builds its model with --module."
        )
    raise LayerlagError(" ".join(steps))


def model_folder(path: Path, name: str | None = None) -> ModelFolder | None:
    """Describe a model folder. None unless transformers, sentence-transformers or timm wrote it."""
    if not is_folder(path):
        return None
    modules = _modules(path / "modules.json")
    file = path / (modules[0]["path"] if modules else "") / "config.json"
    if not os.path.lexists(file):
        return ModelFolder(path, name or str(path), "sentence-transformers", {}, modules) if modules else None
    try:
        config = read_json(file)
    except LayerlagError:
        if modules or any(os.path.lexists(path / weights) for weights in WEIGHTS):
            raise
        return None
    keys = config.keys() if isinstance(config, dict) else set()
    if modules or keys & {"model_type", "auto_map"}:
        library: Library = "sentence-transformers" if modules else "transformers"
        return ModelFolder(path, name or str(path), library, config if keys else {}, modules)
    is_timm = "architecture" in keys and keys & {"pretrained_cfg", "input_size"}
    return ModelFolder(path, name or str(path), "timm", config) if is_timm else None


def folder_around(file: Path, name: str) -> ModelFolder | None:
    """The model folder that holds an ONNX file, directly or under onnx/."""
    parent = Path(os.path.abspath(file)).parent  # noqa: PTH100 - resolve() would follow a link out of the folder
    found = (model_folder(path, name) for path in [parent.parent] * (parent.name == "onnx") + [parent])
    return next(filter(None, found), None)


def graphs_among(names: Collection[str]) -> list[str]:
    paths = map(PurePosixPath, names)
    return sorted(str(path) for path in paths if path.suffix == ".onnx" and str(path.parent) in (".", "onnx"))


def chosen_graph(folder: str, graphs: Sequence[str]) -> str:
    if usual := [name for name in _USUAL_GRAPHS if name in graphs] or (graphs if len(graphs) == 1 else []):
        return usual[0]
    raise LayerlagError(
        f"{folder} has several ONNX models: {listed(graphs)}. Name one, as in {folder}/{graphs[0]}"
    )


def files_under(folder: Path) -> Iterator[Path]:
    """All files at any depth. Links are followed, and hidden folders such as .git are skipped."""
    seen = set()
    for root, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(root))
        folders[:] = sorted(
            name for name in folders if name[0] != "." and os.path.realpath(Path(root, name)) not in seen
        )
        yield from (path for name in sorted(names) if (path := Path(root, name)).is_file())


def _modules(file: Path) -> list[Mapping[str, Any]]:
    entries = read_json(file) if os.path.lexists(file) else []
    if not isinstance(entries, list) or not all(isinstance(e, dict) and "type" in e for e in entries):
        return []
    for entry in entries:
        place = entry.get("path")
        if not isinstance(place, str) or Path(place).is_absolute() or ".." in Path(place).parts:
            raise damaged(file, f"its module {entry['type']} has no path inside the folder")
    return entries


def check_needs_no_code(folder: ModelFolder, classes: Container[str]) -> None:
    """Refuse a folder whose model is defined by code that comes with it.

    `classes` holds the class names that transformers defines. A config's `auto_map` normally points to the
    folder's own code, but an old one may name a class that transformers has since added. Such a model is
    accepted.
    """
    if reason := next(_reasons_for_code(folder, classes), None):
        raise needs_code(folder, reason)


def needs_code(folder: ModelFolder, reason: str) -> LayerlagError:
    return LayerlagError(
        f"{folder.name} needs code of its own ({reason}), and layerlag never runs a folder's code. "
        "If you trust it, build the model in a function and name that with --module package.file:factory."
    )


def _reasons_for_code(folder: ModelFolder, classes: Container[str]) -> Iterator[str]:
    for entry in folder.modules:
        if not str(entry["type"]).startswith("sentence_transformers."):
            yield f"modules.json names {entry['type']}"
    for key, value in _nested_items(folder.config):
        if key == "auto_map" and isinstance(value, dict):
            for name in value.values():
                if isinstance(name, str) and name.rpartition(".")[2] not in classes:
                    yield f"auto_map names {name}"
        elif key.endswith("_implementation") and "/" in str(value):
            yield f"{key} names the hub kernel {value}"


def _nested_items(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield key, value
        yield from _nested_items(value) if isinstance(value, dict) else ()


# The suffixes of the files of configs, tokenizers and preprocessors.
CONFIG_SUFFIXES = (".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken", ".codes")
# Matches the names of config, tokenizer and preprocessor files, and any name that doesn't end in .json or
# .txt. This leaves out data and logs, such as train.json.
_SETTINGS = re.compile(
    r"config|token|vocab|merges|^(modules|normalizer|dict|emoji)\.|template|(?<!\.json)(?<!\.txt)$",
    re.IGNORECASE,
)
# Matches the names of tokenizer files with other suffixes, and of the files that state the terms of use.
_DESCRIPTIONS = re.compile(r"tokenizer|vocab|merges|licen[cs]e|notice|readme", re.IGNORECASE)


# Suffixes of weights files for other frameworks, in addition to those that `is_named_like_a_model` knows.
_OTHER_WEIGHTS = (".msgpack", ".ot", ".h5", ".tflite", ".gguf", ".mlmodel", ".xml")


def write_folder(
    folder: ModelFolder, checkpoints: Sequence[Checkpoint], thresholds: Mapping[str, float], out: Path
) -> None:
    """Copy the folder to `out`, and in the copies of `checkpoints` zero the values below `thresholds`.

    `thresholds` has one value for each tensor to clean, under the name that `ModelFolder.key` gives it.
    """
    announce("Writing the cleaned folder")
    patches = {
        file: (checkpoint, own)
        for checkpoint in checkpoints
        if (own := _thresholds_for(folder, checkpoint, thresholds))
        for file in _files_with_values(checkpoint)
    }
    out.mkdir()
    for file in files_under(folder.path):
        copy = out / file.relative_to(folder.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file in patches:
            _write_patched(file, copy, *patches[file])
        else:
            shutil.copyfile(file, copy)
    for part in folder.parts:  # a sentence-transformers module with no settings has an empty folder
        if part.is_dir():
            (out / part.relative_to(folder.path)).mkdir(parents=True, exist_ok=True)


def other_copies_note(folder: ModelFolder, checkpoints: Sequence[Checkpoint]) -> list[str]:
    """A note on weights files in the folder other than `checkpoints`, if there are any."""
    cleaned = {file for checkpoint in checkpoints for file in (checkpoint.path, *checkpoint.companions)}
    others = [
        file.relative_to(folder.path)
        for file in files_under(folder.path)
        if file not in cleaned and (is_named_like_a_model(file) or file.suffix in _OTHER_WEIGHTS)
    ]
    return [
        f"Other weights in the folder were copied as they are, not cleaned. They are {listed(others)}: "
        "export them again from the new folder, or clean each by its own path."
    ] * bool(others)


def _write_patched(file: Path, copy: Path, checkpoint: Checkpoint, thresholds: Mapping[str, float]) -> None:
    # Patch a copy of the bytes, because these formats' own writers would rename the data files.
    if checkpoint.format in ("onnx", "openvino", "ncnn"):
        copy_patched(file, copy, checkpoint, thresholds)
        return
    weights = identify(file).format.weights
    shard = weights.read(file)
    weights.write(shard, {name: level for name, level in thresholds.items() if name in shard.tensors}, copy)


def _thresholds_for(
    folder: ModelFolder, checkpoint: Checkpoint, thresholds: Mapping[str, float]
) -> dict[str, float]:
    keys = {name: folder.key(checkpoint, name) for name in checkpoint.tensors}
    return {name: thresholds[key] for name, key in keys.items() if key in thresholds}


def _files_with_values(checkpoint: Checkpoint) -> list[Path]:
    is_index = checkpoint.path.suffix == ".json"
    return [*([] if is_index else [checkpoint.path]), *checkpoint.companions]


def files_for_an_export(folder: ModelFolder) -> list[Path]:
    """The relative paths of the files that go with an ONNX export: configs, tokenizers and the licence.

    The later stages of a sentence-transformers model keep their weights, since that library runs them itself.
    """
    stages = [file for part in folder.parts[1:] if part != folder.path for file in files_under(part)]
    tops = dict.fromkeys([folder.path, folder.parts[0]])
    described = [
        file
        for part in [*tops, *(top / "additional_chat_templates" for top in tops)]
        for file in files_in(part)
        if (file.suffix in CONFIG_SUFFIXES and _SETTINGS.search(file.name))
        or (_DESCRIPTIONS.match(file.name) and not is_named_like_a_model(file, loosely=True))
    ]
    return [file.relative_to(folder.path) for file in dict.fromkeys([*described, *stages]) if file.is_file()]
