"""MXNet's weights and symbol files: every version, cleaned copies, and damage."""

import json
import struct
from contextlib import nullcontext, suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerlag.diagnose.formats import mxnet
from layerlag.diagnose.formats.mxnet.lowering.rules import RULES
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import BFLOAT16, SMALLEST_NORMAL

from support import mxnet_reference
from support.lowered import assert_matches, lower, run
from support.mxnet_cases import CASES
from support.mxnet_files import CONV, NORM, WEIGHTS, write_symbol, write_weights
from support.mxnet_reference import in_mxnet
from support.real_models import real_model

DENSE = np.float32([[1, 0, 0], [0, 0, 0], [0, 2, 3]])
DENSE.view(np.uint32)[0, 2] = 5
V1, V2, V3 = (struct.pack("<I", 0xF993FAC8 + n) for n in range(3))
SHAPE, DEVICE_AND_TYPE = struct.pack("<i2q", 2, 3, 3), struct.pack("<3i", 2, 1, 0)
RECORDS = {
    "before-magic": struct.pack("<3I", 2, 3, 3),
    "v1": V1 + SHAPE,
    "v2": V2 + bytes(4) + SHAPE,
    "v3": V3 + bytes(4) + SHAPE,
}


def file_of(*records, names=()):
    listed = b"".join(struct.pack("<Q", len(name)) + name for name in names)
    return (
        struct.pack("<3Q", 0x112, 0, len(records))
        + b"".join(records)
        + struct.pack("<Q", len(names))
        + listed
    )


def arrays_in(path):
    return {name: tensor.load() for name, tensor in mxnet.read(path).tensors.items()}


def assert_same_bits(ours, theirs):
    assert {name: (a.dtype, a.shape, a.tobytes()) for name, a in ours.items()} == {
        name: (a.dtype, a.shape, a.tobytes()) for name, a in theirs.items()
    }


@pytest.mark.parametrize("version", RECORDS)
def test_each_record_version_reads(tmp_path, version):
    path = tmp_path / "weights"
    path.write_bytes(
        file_of(*[RECORDS[version] + DEVICE_AND_TYPE + DENSE.tobytes()] * 2, names=[b"arg:w", b"aux:w"])
    )
    assert mxnet.recognises(path, path.read_bytes())
    assert_same_bits(arrays_in(path), {"w": DENSE, "aux:w": DENSE})


def test_empty_records_end_early(tmp_path):
    empty = bytes(4), V1 + bytes(4), V2 + bytes(8), V3 + struct.pack("<2i", 0, -1)
    (tmp_path / "list").write_bytes(file_of(*empty, RECORDS["v2"] + DEVICE_AND_TYPE + DENSE.tobytes()))
    assert [array.size for array in arrays_in(tmp_path / "list").values()] == [0, 0, 0, 0, 9]


def test_saved_arrays_read_back(tmp_path):
    arrays = {"half": np.ones(3, BFLOAT16), "flags": np.ones((1, 2), bool), "strided": DENSE.T}
    mxnet.params.save(tmp_path / "saved", arrays)
    assert_same_bits(arrays_in(tmp_path / "saved"), arrays)


def test_files_from_real_mxnet_read_and_it_loads_a_cleaned_one(tmp_path):
    for name, expected in in_mxnet(mxnet_reference.write_arrays, tmp_path, DENSE).items():
        assert_same_bits(arrays_in(tmp_path / name), expected)
    source, out = tmp_path / "sparse", tmp_path / "cleaned"
    mxnet.write(mxnet.read(source), {"csr": SMALLEST_NORMAL, "row_sparse": SMALLEST_NORMAL}, out)
    assert sum(a != b for a, b in zip(source.read_bytes(), out.read_bytes(), strict=True)) == 2
    cleaned = in_mxnet(mxnet_reference.load_arrays, out)
    assert [cleaned[name].view(np.uint32)[0, 2] for name in ("csr", "row_sparse", "dense")] == [0, 0, 5]


def test_real_file_from_before_the_magic_number():
    arrays = arrays_in(real_model("mx-legacy-tests") / "legacy_ndarray.v0")
    assert_same_bits(arrays, {str(n): np.arange(128, dtype=np.float32) for n in range(6)})


def test_weights_cut_anywhere_are_called_truncated(tmp_path):
    path = write_weights(tmp_path / "cut.params", first=(2,), second=(1, 3))
    whole = path.read_bytes()
    for length in range(8, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(LayerlagError, match=r"cut\.params is truncated"):
            mxnet.read(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (struct.pack("<3Q", 0x112, 0, 2**60), "arrays, and the limit"),
        (file_of(V1 + struct.pack("<i2q", 2, 2**19, 2**19) + DEVICE_AND_TYPE), "exceeds the file"),
        (file_of(V1 + struct.pack("<iq", 1, -5) + DEVICE_AND_TYPE), "impossible shape"),
        (file_of(V1 + struct.pack("<i", -7)), "axes for array 0"),
        (file_of(V1 + SHAPE + struct.pack("<3i", 1, 0, 99)), "unknown element type 99"),
        (file_of(V2 + struct.pack("<i", 7)), "unknown storage type 7"),
        (file_of(bytes(4), names=[b"a", b"b"]), "1 arrays and 2 names"),
    ],
)
def test_damaged_weights_name_the_cause(tmp_path, content, cause):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(LayerlagError, match=cause):
        mxnet.read(tmp_path / "bad")


ROW_SPARSE = b"".join(
    [
        V2 + struct.pack("<2i2q", 1, 2, 1, 3) + SHAPE + DEVICE_AND_TYPE + struct.pack("<2iq", 6, 1, 1),
        DENSE[2].tobytes() + struct.pack("<q", 2),
    ]
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(8, 200), st.integers(0, 255)), max_size=4))
def test_corrupt_weights_read_or_are_refused(tmp_path_factory, edits):
    content = bytearray(
        file_of(ROW_SPARSE, RECORDS["v1"] + DEVICE_AND_TYPE + DENSE.tobytes(), names=[b"a", b"b"])
    )
    for offset, value in edits:
        content[offset] = value
    path = tmp_path_factory.getbasetemp() / "corrupt.params"
    path.write_bytes(content)
    with suppress(LayerlagError) if edits else nullcontext():
        for tensor in mxnet.read(path).tensors.values():
            assert tensor.size > 10**6 or tensor.load().shape == tensor.shape


@pytest.mark.parametrize(
    "reformat",
    [
        lambda graph: json.dumps(graph, separators=(",", ":")).encode("utf-8-sig"),
        lambda graph: json.dumps(graph, indent="\t", sort_keys=True).replace("\n", "\r\n").encode("utf-16"),
        lambda graph: json.dumps({"attrs": {"notes": "x" * 5000}} | graph).encode(),
    ],
)
def test_reformatted_symbol_gives_the_same_outputs(tmp_path, reformat):
    files = write_symbol(tmp_path / "graph", [CONV, NORM]), write_weights(tmp_path / "weights", **WEIGHTS)
    x = np.ones((1, 3, 4, 4), np.float32)
    expected = run(lower(mxnet, *files, data=x.shape), x)
    files[0].write_bytes(reformat(json.loads(files[0].read_text())))
    assert mxnet.recognises_graph(files[0], files[0].read_bytes()[:4096])
    assert_matches(run(lower(mxnet, *files, data=x.shape), x), expected)


@pytest.mark.parametrize(
    "text", ['{"nodes": [1, 2], "links": []}', '{"source": "x"}', 'layer { "op": "null" }']
)
def test_other_files_are_not_symbols(tmp_path, text):
    (tmp_path / "other").write_text(text)
    assert not mxnet.recognises_graph(tmp_path / "other", text.encode())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"nodes": [{"op": "null", "na', "JSON is truncated"),
        ('{"nodes": []}', "no list of nodes"),
        ('{"nodes": [{"op": "null"}]}', "node 0 has no operator or no name"),
        ('{"nodes": [{"op": "relu", "name": "r", "inputs": [[0, 0]]}]}', "inputs of r refer to a node"),
        ('{"nodes": [{"op": "null", "name": "x", "attrs": [1]}]}', "options of x"),
        ('{"nodes": [{"op": "null", "name": "x"}]}', "outputs are not listed"),
    ],
)
def test_damaged_symbol_names_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(LayerlagError, match=rf"bad\.json.*{cause}"):
        mxnet.graph_tensors(tmp_path / "bad.json")


OPTION_NAMES = sorted(
    {part.split("=")[0] for name in CASES for part in name.replace("(", ",").split(",") if "=" in part}
)
OPTION_VALUES = [
    "0",
    "1",
    "2",
    "-1",
    "-4",
    "(2, 2)",
    "(0, -2)",
    "()",
    "None",
    "True",
    "nan",
    "inf",
    "x",
    "9" * 30,
]


@settings(derandomize=True, max_examples=600, deadline=None, database=None)
@given(
    st.sampled_from(sorted(RULES)),
    st.dictionaries(st.sampled_from(OPTION_NAMES), st.sampled_from(OPTION_VALUES), min_size=20),
    st.sampled_from(
        ["", "data", "data data", "data a_weight b_weight", "data a_weight b_weight c_bias d_bias"]
    ),
    st.sampled_from([(4,), (2, 4), (1, 4, 4, 4)]),
)
def test_any_options_lower_or_are_refused(tmp_path_factory, op, options, inputs, shape):
    symbol = write_symbol(tmp_path_factory.getbasetemp() / "any.json", [(op, "layer", inputs, options)])
    with suppress(LayerlagError):
        assert lower(mxnet, symbol, data=shape).nodes
