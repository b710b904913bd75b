"""Downloads a model that is named `hf:OWNER/NAME` from the Hugging Face Hub, with only the files it needs."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from layerlag.diagnose.base.libraries import import_optional
from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.formats.hub import (
    CONFIG_SUFFIXES,
    WEIGHTS,
    chosen_graph,
    graphs_among,
    variant_of,
    weights_name,
)
from layerlag.kernels.errors import LayerlagError

_SPEC = re.compile(r"hf:(?P<repo>[^/@]+(/[^/@]+)?)(@(?P<revision>[^/]+))?(/(?P<file>.+))?")
# Matches the top folder ("."), and the folder of a sentence-transformers module, such as 1_Pooling.
_MODULE_FOLDER = re.compile(r"\.|\d+_\w+(/.+)?")


def is_hub_name(model: object) -> bool:
    text = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    return text.startswith("hf:") and not os.path.lexists(text)


def fetch(name: str, onnx: bool = False) -> Path:
    """Download `hf:OWNER/NAME[@REVISION][/FILE]`, and return the path of the folder or file in the cache.

    Without FILE, only one set of weights is fetched. That is the ONNX model if there is one and either `onnx`
    is set or the repository has no PyTorch weights. Otherwise it is the PyTorch weights.
    """
    if not (spec := _SPEC.fullmatch(name)):
        raise LayerlagError(f"{name} names no repository. Write it as hf:OWNER/NAME.")
    hub = import_optional("huggingface_hub", "huggingface_hub", "hf")
    repo, revision, file = spec["repo"], spec["revision"], spec["file"]
    announce(f"Fetching {repo}")
    try:
        if hub.is_offline_mode():
            cached = Path(hub.hf_hub_download(repo, file or "config.json", revision=revision))
            return cached if file else cached.parent
        wanted = files_to_fetch(name, hub.list_repo_files(repo, revision=revision), file, onnx)
        patterns = [glob.escape(path) for path in wanted]
        with hub.utils.disable_progress_bars():
            snapshot = hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
    except LayerlagError:
        raise
    except Exception as error:  # from huggingface_hub, or from whichever HTTP client it uses
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if hub.is_offline_mode():
            raise LayerlagError(f"{name} is not in the cache. Unset HF_HUB_OFFLINE to fetch it.") from None
        raise LayerlagError(
            f"{name} could not be fetched: {cause}. Check the name, the network and `hf auth login`. "
            "For a copy that is already in the cache, set HF_HUB_OFFLINE=1."
        ) from None
    return Path(snapshot, file or "")


def files_to_fetch(name: str, files: Sequence[str], file: str | None, onnx: bool) -> list[str]:
    paths = [path for path in map(PurePosixPath, files) if _MODULE_FOLDER.fullmatch(str(path.parent))]
    weights = [str(path) for part in {path.parent for path in paths} for path in _weights(part, paths)]
    graphs = graphs_among(files)
    if not file and graphs and (onnx or not weights):
        file = chosen_graph(name, graphs)
    if file and file not in files:
        raise LayerlagError(f"{name}: the repository has no file {file}. Check its name.")
    if not file and not weights:
        raise LayerlagError(
            f"{name} has no {WEIGHTS[0]} or ONNX model. Name one of its files, as in {name}/FILE."
        )
    described = [str(path) for path in paths if path.suffix in CONFIG_SUFFIXES and path.name not in WEIGHTS]
    # The name of an ONNX model's external data starts with the model's own name.
    return [*described, *([item for item in files if item.startswith(file)] if file else weights)]


def _weights(part: PurePosixPath, paths: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    """The weights file that torch would load from the folder `part`, with its shards."""
    own = [path for path in paths if path.parent == part]
    first = weights_name([path.name for path in own])
    stem, _, suffix = first.partition(".index.")[0].partition(".")
    middle = rf"\.{variant}" if (variant := variant_of(first)) else rf"(\.{suffix})?"
    shards = rf"{stem}{middle}-\d+-of-\d+\.{suffix}" if first.endswith(".json") else ""
    return [path for path in own if path.name == first or re.fullmatch(shards, path.name)]
