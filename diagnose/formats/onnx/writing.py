"""A patched copy of an ONNX file and of its external data."""

import os
from collections.abc import Mapping
from pathlib import Path

from layerlag.diagnose.formats.extents import copy_patched, write_patched
from layerlag.diagnose.formats.onnx.contents import data_files, read_entries
from layerlag.diagnose.formats.onnx.splicing import spliced
from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.formats.wire import encode_bytes
from layerlag.diagnose.model.checkpoint import Checkpoint


def write(checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
    entries = read_entries(checkpoint.path)
    sources = data_files(entries)
    if not sources:
        return write_patched(checkpoint, thresholds, out)
    copies = {
        source: out.with_name(f"{out.name}.data" if len(sources) == 1 else f"{out.name}.{number}.data")
        for number, source in enumerate(sources)
    }
    for source, copy in copies.items():
        copy_patched(source, copy, checkpoint, thresholds)
    edits = [
        ((*entry.trail, external.entry), _location(external.entry.number, copies[external.path].name))
        for entry in entries
        if (external := entry.external)
    ]
    # Values are patched first, while their offsets still hold.
    patched = out.with_name(f"{out.name}.patched")
    try:
        copy_patched(checkpoint.path, patched, checkpoint, thresholds)
        with Reader(patched) as reader, out.open("wb") as file:
            file.writelines(spliced(reader, edits))
    finally:
        patched.unlink(missing_ok=True)
    return [out, *copies.values()]


def _location(number: int, name: str) -> bytes:
    return encode_bytes(number, encode_bytes(1, b"location") + encode_bytes(2, os.fsencode(name)))
