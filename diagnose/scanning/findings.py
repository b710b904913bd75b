"""Turns a scan's counts into findings, for each file and for each series of training checkpoints (a trend).

A scan runs no model, so it can only call a tensor a suspect: one whose subnormal or tiny values may slow the
model. A tiny value is normal but below 1.08e-19. A dead channel has only weights that are tiny or smaller.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from layerlag.diagnose.base.wording import counted, listed, percent
from layerlag.diagnose.formats.names import is_named_like_an_epoch, series_key, training_order
from layerlag.diagnose.formats.registry import FORMATS, cleaned_name, no_graph_step
from layerlag.diagnose.report.base import Finding, Kind
from layerlag.diagnose.report.next_step import NextStep
from layerlag.diagnose.report.scan import FileScan, TensorScan, Trend, TrendPoint
from layerlag.diagnose.scanning.counting import ABOVE_TINY

# An AVX-512 vector has this many float32 lanes. A multiple of it also fills narrower vectors.
_LANES = 16
_SPARSE_SHARE = 0.5
_SMALLEST_SPARSE = 256


def file_findings(file: FileScan) -> list[Finding]:
    return [*_suspects(file), *_harmless_values(file), *_sparsity(file), *_layout(file)]


def trend_findings(trend: Trend) -> list[Finding]:
    if not trend.began_at or not trend.tensor:
        return []
    paths = [point.path for point in trend.checkpoints]
    if index := paths.index(trend.began_at):
        message = f"Tiny values first appear in {trend.began_at}, in {trend.tensor}."
        fix = f"The checkpoint before it is {paths[index - 1]}."
    else:
        message = f"Values are already tiny in the first checkpoint, {trend.began_at}, in {trend.tensor}."
        fix = None
    layers = [trend.tensor]
    return [
        Finding(
            kind="subnormal", code="decay-began", severity="suspect", message=message, layers=layers, fix=fix
        )
    ]


def _suspects(file: FileScan) -> Iterator[Finding]:
    subnormal = [tensor for tensor in file.suspects if tensor.subnormal]
    tiny = [tensor for tensor in file.suspects if not tensor.subnormal]
    subnormals = counted(sum(tensor.subnormal for tensor in subnormal), "subnormal value")
    small = f"{counted(sum(tensor.tiny for tensor in tiny), 'value')} so small that products can underflow"
    for code, tensors, what in (("stored-subnormals", subnormal, subnormals), ("tiny-values", tiny, small)):
        if tensors:
            yield Finding(
                kind="subnormal",
                code=code,
                severity="suspect",
                message=f"{file.path} has {what}, in {_tensor_names(tensors)}.",
                layers=[tensor.name for tensor in tensors],
                fix=_next_step(file),
            )


def _next_step(file: FileScan) -> str:
    """The commands that measure what the suspects cost, that zero them, and that accept any that remain."""
    path, format_ = Path(file.path), next(entry for entry in FORMATS if entry.name == file.format)
    diagnose = NextStep("diagnose", file.path)
    clean = NextStep("clean", file.path, {"output": cleaned_name(path)})
    accept = NextStep("scan", file.path, {"fail_on": "problem"})
    kept = f"`clean` kept them, and could not show that they are harmless. To accept them: {accept}"
    if file.graph:
        is_found = Path(file.graph) in (path, format_.graph_beside(path))
        graph = None if is_found else file.graph
        step = f"To zero the slow ones, and record the rest as harmless: {clean.with_options(graph=graph)}"
        cost = [f"To learn what they cost: {diagnose.with_options(graph=graph)}"]
        return "\n".join([*cost, kept if file.is_cleaned else step])
    if format_.no_graph:
        cost = [no_graph_step(file.format, file.path)]
    elif file.format in ("mxnet", "caffe"):
        cost = [f"To learn what they cost: {diagnose.with_options(graph='FILE')}"]
    elif (path.parent / "config.json").is_file():
        cost = [f"To learn what they cost: {NextStep('diagnose', str(path.parent))}"]
    elif file.format == "npy":
        cost = []
    else:
        with_module = diagnose.with_options(module="FILE:FACTORY", inputs="INPUT")
        cost = [f"To learn what they cost, name the function that builds the module: {with_module}"]
    if file.is_cleaned:
        return "\n".join([*cost, kept])
    cleanable = [tensor for tensor in file.suspects if tensor.role not in ("scale", "aliased")]
    never = "`clean` never changes quantisation scales or tensors that overlap others. To accept them"
    if not cleanable:
        return "\n".join([*cost, f"{never}: {accept}"])
    zero = clean.with_options(threshold=ABOVE_TINY if any(tensor.tiny for tensor in cleanable) else None)
    if len(cleanable) == len(file.suspects):
        return "\n".join([*cost, f"To zero them without checking the outputs: {zero}"])
    rest = f"{never} in the copy: {replace(accept, model=cleaned_name(path))}"
    return "\n".join([*cost, f"To zero those in the weights, without checking the outputs: {zero}", rest])


def _harmless_values(file: FileScan) -> Iterator[Finding]:
    what = f"small values that were no problem when `clean` ran it in {file.checked_in}"
    yield from _note(file, "subnormal", "checked-values", [t for t in file.tensors if t.checked], what)
    harmless = [t for t in file.tensors if t.subnormal and not (t.suspect or t.checked)]
    half = [tensor for tensor in harmless if tensor.dtype == "float16"]
    statistics, optimiser = (
        [t for t in harmless if t.role == role and t.dtype != "float16"]
        for role in ("statistic", "optimiser")
    )
    for code, tensors, reason in (
        (
            "float16-subnormals",
            half,
            "float16, which are normal numbers once converted to float32, and may affect the outputs",
        ),
        ("batchnorm-statistics", statistics, "BatchNorm statistics, which engines fold away before they run"),
        ("optimiser-state", optimiser, "optimiser state, which inference never reads"),
    ):
        what = counted(sum(tensor.subnormal for tensor in tensors), "subnormal")
        yield from _note(file, "subnormal", code, tensors, f"{what} in {reason}")
    nonfinite = [tensor for tensor in file.tensors if tensor.nonfinite]
    what = counted(sum(tensor.nonfinite for tensor in nonfinite), "infinite or NaN value")
    message = f"{what}, which may be intended, as in attention masks or clipping limits"
    yield from _note(file, "runtime", "nonfinite", nonfinite, message)


def _sparsity(file: FileScan) -> Iterator[Finding]:
    dead = [tensor for tensor in file.tensors if tensor.dead_channels]
    what = counted(sum(tensor.dead_channels for tensor in dead), "dead channel")
    yield from _note(file, "sparsity", "dead-channels", dead, f"{what}, which engines still compute in full")
    sparse = [tensor for tensor in file.tensors if _is_sparse(tensor)]
    share = sum(tensor.zero for tensor in sparse) / max(sum(tensor.size for tensor in sparse), 1)
    what = f"weights that are {percent(share)} zeros, which dense kernels don't skip"
    yield from _note(file, "sparsity", "unstructured-sparsity", sparse, what)


def _is_sparse(tensor: TensorScan) -> bool:
    """Whether a weight matrix is mostly zeros, not counting its dead channels."""
    is_matrix = tensor.role in ("weight", "filters") and len(tensor.shape) > 1 and tensor.dtype != "bool"
    if not is_matrix or tensor.size < _SMALLEST_SPARSE:
        return False
    in_dead = tensor.size // tensor.shape[0] * tensor.dead_channels
    return tensor.zero - in_dead >= _SPARSE_SHARE * (tensor.size - in_dead) > 0


def _layout(file: FileScan) -> Iterator[Finding]:
    unaligned = [t for t in file.tensors if t.role == "filters" and t.shape[:1] and t.shape[0] % _LANES]
    what = f"channel counts that are not a multiple of {_LANES}, which leaves vector lanes idle"
    yield from _note(file, "layout", "unaligned-channels", unaligned, what)
    strided = [tensor for tensor in file.tensors if tensor.strided]
    what = "strided storage, which some kernels copy on each call"
    yield from _note(file, "layout", "strided-array", strided, what)


def _note(
    file: FileScan, kind: Kind, code: str, tensors: Sequence[TensorScan], what: str
) -> Iterator[Finding]:
    if tensors:
        message = f"{file.path} has {what} ({_tensor_names(tensors)})."
        yield Finding(
            kind=kind, code=code, severity="note", message=message, layers=[t.name for t in tensors]
        )


def _tensor_names(tensors: Sequence[TensorScan]) -> str:
    return listed((tensor.name for tensor in tensors), 2)


def find_trends(files: Sequence[FileScan]) -> list[Trend]:
    """Groups the files into training runs, and finds the checkpoint at which each run's tiny values began.

    Files form a run if they have the same tensor names, and their names or folders differ only in numbers.
    """
    by_name = _group_files([file for file in files if file.tensors], _name_without_numbers)
    by_folder = _group_files([group[0] for group in by_name if len(group) == 1], _folder_without_numbers)
    runs = [group for group in (*by_name, *by_folder) if len(group) > 1]
    return [_trend(sorted(run, key=lambda file: training_order(Path(file.path)))) for run in runs]


def _name_without_numbers(path: Path) -> Hashable:
    return path.parent, series_key(Path(path.name))


def _folder_without_numbers(path: Path) -> Hashable:
    # Group by the folder that holds the epoch folders. A file may lie deeper, as in `checkpoint-500/unet/`.
    home = next(filter(is_named_like_an_epoch, path.parents), path.parent).parent
    return home, series_key(path.relative_to(home))


def _group_files(files: Sequence[FileScan], key: Callable[[Path], Hashable]) -> list[list[FileScan]]:
    groups = defaultdict(list)
    for file in files:
        # Optimiser state is ignored, since the first checkpoint may have none. So is the name of a .npy
        # file's tensor, which is only the file's name.
        names = frozenset(tensor.name for tensor in file.tensors if tensor.role != "optimiser")
        groups[key(Path(file.path)), file.format == "npy" or names].append(file)
    return list(groups.values())


def _trend(run: Sequence[FileScan]) -> Trend:
    suspects = [file.suspects for file in run]
    # A tensor with the same counts in every checkpoint was suspect before training. Ignore it if others
    # change, or it would hide the checkpoint at which they start to decay.
    constant = set.intersection(*(set(map(_counts, found)) for found in suspects))
    changing = [[tensor for tensor in found if _counts(tensor) not in constant] for found in suspects]
    evidence = zip(run, changing if any(changing) else suspects, strict=True)
    began_at, tensor = next(((file.path, found[0].name) for file, found in evidence if found), (None, None))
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


def _counts(tensor: TensorScan) -> tuple[str, int, int]:
    return tensor.name, tensor.subnormal, tensor.tiny
