"""The record by which `scan` knows that `clean` ran a model and found its remaining tiny values harmless.

`clean` zeroes only the values that cost time, so its copy may still have suspects: tensors whose tiny values
`scan` would flag. The names of the harmless ones go into a hidden file beside the copy, with a hash of the
copy, so that the record is ignored once the copy changes. The record's key "final" says that `clean` used its
default settings, so `scan` need not suggest running it again for the other suspects.
"""

import hashlib
import json
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from layerlag.diagnose.report.scan import FileScan
from layerlag.kernels.atomic import write_atomically


def record_path(weights: Path) -> Path:
    return weights.with_name(f".{weights.name}.checked.json")


def write_record(file: FileScan, checked: Container[str], engine: str, used_defaults: bool) -> list[str]:
    """Records the file's suspects that are among the `checked` tensors, and returns their names.

    An earlier record is always replaced, since its hash could still match and keep it in force.
    """
    # A suspect that an earlier record lists has `checked` set, and not `suspect`.
    names = [t.name for t in file.tensors if (t.suspect or t.checked) and t.name in checked]
    if names or (used_defaults and file.suspects) or record_path(Path(file.path)).exists():
        record = {
            "version": 1,
            "sha256": _hashes(file),
            "engine": engine,
            "tensors": names,
            "final": used_defaults,
        }
        write_atomically(record_path(Path(file.path)), json.dumps(record, indent=1) + "\n")
    return names


def without_checked_suspects(file: FileScan) -> FileScan:
    """Marks the recorded tensors as checked. A missing, damaged or outdated record changes nothing."""
    path = record_path(Path(file.path))
    try:
        if not (file.suspects and path.is_file()):
            return file
        record = json.loads(path.read_bytes())
        if record["sha256"] != _hashes(file):
            return file
        names = {tensor.name for tensor in file.suspects} & {*record["tensors"]}
        engine = str(record["engine"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return file
    tensors = [replace(t, suspect=False, checked=True) if t.name in names else t for t in file.tensors]
    used_defaults = record.get("final") is True
    return replace(file, tensors=tensors, checked_in=engine if names else None, is_cleaned=used_defaults)


def _hashes(file: FileScan) -> list[str]:
    """The sorted hashes of the file, of the other files that hold its weights, and of its graph."""
    hashes = []
    beside = [*file.companions, *([Path(file.graph).name] if file.graph else [])]
    for path in filter(Path.is_file, {Path(file.path), *(Path(file.path).parent / name for name in beside)}):
        with path.open("rb") as stream:
            hashes.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return sorted(hashes)
