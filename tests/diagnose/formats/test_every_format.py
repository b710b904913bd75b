"""What holds for all formats: reading, writing a patched copy, and refusing damage."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerlag.diagnose import LayerlagError, scan
from layerlag.diagnose.formats import open_checkpoint, open_model, write_cleaned
from layerlag.kernels.fpmode import Flush, flush_mode

from support.checkpoints import NORMAL, WRITERS, assert_same_bits, changed_bytes, decayed, flushed
from support.fuzzing import exercise

SINGLE_FILES = [name for name in WRITERS if name not in ("onnx-external", "safetensors-shards")]
each_format = pytest.mark.parametrize("name", WRITERS)


def first_tensor(checkpoint):
    return next(iter(checkpoint.tensors.values()))


@each_format
def test_values_are_read_exactly_under_flushing(name, tmp_path):
    path = WRITERS[name](tmp_path)
    with flush_mode(Flush.ON):
        loaded, report = first_tensor(open_checkpoint(path)).load(), scan(path)
    assert_same_bits(loaded, decayed())
    assert (report.files[0].format, report.files[0].tensors[0].subnormal) == (name.partition("-")[0], 3)


@each_format
def test_content_decides_and_not_the_name(name, tmp_path):
    folder = tmp_path / "模型 [v2]: final"
    folder.mkdir()
    path = WRITERS[name](folder).rename(folder / "Веса a:b.ONNX")
    model = open_model(path)
    assert model.checkpoint.format == name.partition("-")[0]
    assert (model.network is not None) == name.startswith(("onnx", "mxnet", "caffe"))
    assert [file.path for file in scan(folder).files] == [str(path)]


@each_format
def test_a_cleaned_copy_stands_alone_and_leaves_the_original(name, tmp_path):
    (tmp_path / "out").mkdir()
    model = open_model(WRITERS[name](tmp_path))
    originals = {path: path.read_bytes() for path in (model.checkpoint.path, *model.checkpoint.companions)}
    out = tmp_path / "out" / f"clean{model.checkpoint.path.suffix}"
    written = write_cleaned(model, {first_tensor(model.checkpoint).name: NORMAL}, out)
    assert written[0] == out and sorted(written) == sorted(out.parent.iterdir())
    assert len(written) == len(originals)
    assert not {path.name for path in written} & {path.name for path in originals}
    cleaned = open_model(out)
    assert_same_bits(first_tensor(cleaned.checkpoint).load(), flushed(decayed()))
    assert (cleaned.network is None) == (model.network is None)
    assert {path: path.read_bytes() for path in originals} == originals


@pytest.mark.parametrize("name", SINGLE_FILES)
def test_only_the_changed_values_differ(name, tmp_path):
    path = WRITERS[name](tmp_path)
    model = open_model(path)
    assert changed_bytes(path, write_cleaned(model, {}, tmp_path / "same")[0]) == 0
    if not name.startswith("npz"):  # a zip's checksums change too
        out = write_cleaned(model, dict.fromkeys(model.checkpoint.tensors, NORMAL), tmp_path / "clean")[0]
        assert changed_bytes(path, out) == 3


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "onnx-external"])
def test_a_cut_anywhere_is_refused(name, tmp_path):
    path = WRITERS[name](tmp_path)
    data = path.read_bytes()
    for size in [*range(0, len(data), 7), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(LayerlagError, match="truncated" if size > 80 else path.name):
            open_model(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>404</html>", "HTML"),
        (b"\x1f\x8b\x08" + bytes(99), "Unpack it"),
        (b"\x80\x04\x95" + bytes(99), "pickle"),
        (bytes(999), "blank"),
        (b'{"abc": {"error": "no such key, and this is no safetensors header"}}', "not in a format"),
    ],
)
def test_what_is_no_model_is_named(content, cause, tmp_path):
    (tmp_path / "net.onnx").write_bytes(content)
    for path in (tmp_path / "net.onnx", tmp_path):
        for attempt in (open_model, scan):
            with pytest.raises(LayerlagError, match=rf"net\.onnx .*{cause}"):
                attempt(path)


@each_format
def test_random_damage_is_refused_or_read(name, tmp_path):
    path = WRITERS[name](tmp_path)
    files = {file: file.read_bytes() for file in sorted(tmp_path.iterdir())}
    edit = st.tuples(st.integers(0, 1 << 16), st.integers(0, 2), st.binary(min_size=1, max_size=2))

    @settings(derandomize=True, max_examples=60, deadline=None, database=None)
    @given(st.sampled_from(list(files)), st.lists(edit, min_size=1, max_size=3))
    def check(file, edits):
        data = bytearray(files[file])
        for place, removed, added in edits:
            data[place % len(data) : place % len(data) + removed] = added
        file.write_bytes(data)
        try:
            exercise(path)
        finally:
            file.write_bytes(files[file])

    check()


def test_a_scan_imports_no_framework(tmp_path):
    for name, write in WRITERS.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name)
    script = (
        "import sys; from layerlag.diagnose import scan; print(len(scan(sys.argv[1]).files), *sys.modules)"
    )
    count, *modules = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert int(count) == len(WRITERS)
    assert not {"onnx", "onnxruntime", "torch", "mxnet", "PIL", "distributed", "msgspec"} & set(modules)
