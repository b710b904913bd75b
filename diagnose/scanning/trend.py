"""Finds the training runs among scanned files, and where each one's decay began."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from layerlag.diagnose.formats.names import is_named_like_an_epoch, series_key, training_order
from layerlag.diagnose.report.scan import FileScan, TensorScan, Trend, TrendPoint


def find_trends(files: Sequence[FileScan]) -> list[Trend]:
    """A run is files with the same weights whose names, or else whose folders' names, differ in numbers."""
    by_name = _grouped([file for file in files if file.tensors], _numbered_name)
    by_folder = _grouped([group[0] for group in by_name if len(group) == 1], _numbered_folder)
    runs = [group for group in (*by_name, *by_folder) if len(group) > 1]
    return [_trend(sorted(run, key=lambda file: training_order(Path(file.path)))) for run in runs]


def _numbered_name(path: Path) -> Hashable:
    return path.parent, series_key(Path(path.name))


def _numbered_folder(path: Path) -> Hashable:
    # A pipeline keeps each of its models in a folder of its own, as in `checkpoint-500/unet/`.
    home = next(filter(is_named_like_an_epoch, path.parents), path.parent).parent
    return home, series_key(path.relative_to(home))


def _grouped(files: Sequence[FileScan], key: Callable[[Path], Hashable]) -> list[list[FileScan]]:
    groups = defaultdict(list)
    for file in files:
        # Optimiser state is absent before the first step, and an .npy's one tensor is named after its file.
        names = frozenset(tensor.name for tensor in file.tensors if tensor.role != "optimiser")
        groups[key(Path(file.path)), file.format == "npy" or names].append(file)
    return list(groups.values())


def _trend(run: Sequence[FileScan]) -> Trend:
    suspects = [file.suspects for file in run]
    # What is the same from first to last was there before the training, and would hide the real onset.
    constant = set.intersection(*(set(map(_state, found)) for found in suspects))
    changing = [[tensor for tensor in found if _state(tensor) not in constant] for found in suspects]
    onsets = [
        (file.path, found[0].name)
        for file, found in zip(run, changing if any(changing) else suspects, strict=True)
        if found
    ]
    began_at, tensor = onsets[0] if onsets else (None, None)
    points = [
        TrendPoint(
            path=file.path,
            subnormal=sum(tensor.subnormal for tensor in found),
            tiny=sum(tensor.tiny for tensor in found),
            tensors=len(found),
        )
        for file, found in zip(run, suspects, strict=True)
    ]
    return Trend(checkpoints=points, began_at=began_at, tensor=tensor)


def _state(tensor: TensorScan) -> tuple[str, int, int]:
    return tensor.name, tensor.subnormal, tensor.tiny
