"""PyTorch checkpoints, as a zip or the legacy stream. Only reading one needs `torch`."""

import bisect
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from layerlag.diagnose.formats import archive
from layerlag.diagnose.formats.extents import copy_patched
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.kernels.errors import LayerlagError

# The pickled form of the number that starts a legacy stream.
_LEGACY_MAGIC = b"\x8a\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_FIRST_RECORDS = ("/data.pkl", "/version", "/byteorder", "/.format_version")


def recognises(path: Path, head: bytes) -> bool:
    first = archive.first_member_name(head)
    if first.endswith(_FIRST_RECORDS) or (first.rpartition("/data/")[2].isdigit() and "/data/" in first):
        return True
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


def read(path: Path) -> Checkpoint:
    if not find_spec("torch"):
        raise LayerlagError(
            f"{path} is a PyTorch checkpoint, and reading one needs PyTorch. "
            "Install layerlag's `torch` extra, or run `pip install torch`."
        )
    from layerlag.diagnose.formats.torch.tensors import read_tensors

    tensors = read_tensors(path)
    return Checkpoint(path, "torch", tensors, notes=() if tensors else (f"{path.name} holds no tensors.",))


def write(checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
    copy_patched(checkpoint.path, out, checkpoint, thresholds)
    if thresholds and archive.is_archive(checkpoint.path):
        members = sorted(archive.members(checkpoint.path), key=lambda member: member.offset)
        tensors = [checkpoint.tensors[name] for name in thresholds]
        # A tensor with gaps has no extent to say which member it is in.
        if not any(tensor.patch for tensor in tensors):
            starts = [member.offset for member in members]
            touched = {
                bisect.bisect(starts, place.offset) - 1 for tensor in tensors for place in tensor.extents
            }
            members = [members[index] for index in touched]
        archive.refresh_checksums(out, [member for member in members if not member.compressed])
    return [out]
