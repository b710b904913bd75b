"""Coverage-guided fuzzing of the parsers, by hand. Needs `pip install atheris`.

python tests/fuzz_formats.py FORMAT [FILE] [-max_total_time=60]

FORMAT is a key of one of the WRITERS below, and FILE one of its other files, such as net.prototxt.
It may also be a member of its zip, such as net/data.pkl, which the zip's checksums would otherwise shield.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["layerlag"], enable_loader_override=False):
    from support.checkpoints import WRITERS
    from support.deployed_files import WRITERS as DEPLOYED_WRITERS
    from support.fuzzing import exercise
    from support.library_files import LIBRARY_WRITERS

    flags = [argument for argument in sys.argv[1:] if argument.startswith("-")]
    name, *other = (argument for argument in sys.argv[1:] if argument not in flags)
    scratch = tempfile.TemporaryDirectory(prefix="layerlag-fuzz-")
    model = (WRITERS | LIBRARY_WRITERS | DEPLOYED_WRITERS)[name](Path(scratch.name))
    exercise(model)  # the formats' modules load on first use, and must do so while instrumented

members = {}
if other and zipfile.is_zipfile(model):
    with zipfile.ZipFile(model) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
target, corpus = model.with_name(other[0]) if other and not members else model, Path(scratch.name, ".corpus")
corpus.mkdir()
(corpus / "seed").write_bytes(members[other[0]] if members else target.read_bytes())


def one_input(data):
    if members:
        with zipfile.ZipFile(target, "w") as archive:
            for member, content in (members | {other[0]: data}).items():
                archive.writestr(member, content)
    else:
        target.write_bytes(data)
    exercise(model)


atheris.Setup([sys.argv[0], str(corpus), "-timeout=10", *flags], one_input)
atheris.Fuzz()
