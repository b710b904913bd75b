"""OpenVINO IR files are read as OpenVINO reads them."""

import numpy as np
import pytest

from layerlag.diagnose import LayerlagError, scan
from layerlag.diagnose.cleaning.changes import can_clean
from layerlag.diagnose.formats import open_model

from support.checkpoints import decayed
from support.deployed_files import WRITERS, openvino, openvino_chain
from support.extras import require

require("openvino")


def saved(folder, build):
    library, op = openvino()
    x = op.parameter([-1, 8], np.float32, name="x")

    def stored(name, values):
        node = library.op.Constant(values)
        node.friendly_name = name
        return node

    library.save_model(library.Model([build(op, x, stored)], [x]), path := folder / "net.xml", False)
    return path


def subnormals(path):
    return {tensor.name: tensor.subnormal for tensor in scan(path).files[0].tensors}


def cleanable(path):
    return [name for name, tensor in open_model(path).checkpoint.tensors.items() if can_clean(tensor)]


def test_what_saving_compressed_is_float16_and_no_suspect(tmp_path):
    weight = decayed(subnormals=0)
    weight.flat[:4] = 1e-6
    path = openvino_chain(tmp_path, [weight], compress=True)
    (tensor,) = scan(path).files[0].tensors
    assert (tensor.dtype, tensor.subnormal, tensor.suspect) == ("float16", 4, False)
    assert cleanable(path) == []


def test_equal_constants_share_their_bytes_and_count_once(tmp_path):
    path = saved(
        tmp_path, lambda op, x, stored: x * stored("a", decayed((8,))) + stored("b", decayed((1, 8)))
    )
    assert path.with_suffix(".bin").stat().st_size == 32
    assert subnormals(path) == {"a": 3}
    assert [spec.shape for spec in open_model(path).network.inputs] == [(None, 8)]


def test_bytes_that_integers_share_are_spared(tmp_path):
    shape = np.array([2, 4], np.int32)

    def build(op, x, stored):
        return op.reshape(op.reshape(x, stored("shape", shape), False), [4, 2], False) * stored(
            "w", shape.view("f4")
        )

    path = saved(tmp_path, build)
    assert path.with_suffix(".bin").stat().st_size == 8 + 16
    assert subnormals(path)["w"] == 2 and cleanable(path) == []


def test_the_scales_of_compressed_weights_are_scanned_and_spared(tmp_path):
    def build(op, x, stored):
        codes = op.convert(stored("codes", decayed((8, 2), subnormals=16).view(np.uint8)), np.float32)
        weight = (codes - stored("zero", np.full((8, 1), 3, np.float32))) * stored("scale", decayed((8, 1)))
        return op.matmul(x, weight, False, True) + stored("bias", decayed((8,), subnormals=1))

    path = saved(tmp_path, build)
    assert subnormals(path) == {"codes": 0, "zero": 0, "scale": 3, "bias": 1}
    assert cleanable(path) == ["bias"]


def test_constants_in_a_branch_are_found(tmp_path):
    def build(op, x, stored):
        branch, results = op.if_op(op.constant(True)), []
        inner = [op.parameter([-1, 8], np.float32) for _ in range(2)]
        for at, setter in enumerate((branch.set_then_body, branch.set_else_body)):
            results.append(op.result(inner[at] * stored(f"w{at}", decayed((8,), subnormals=at + 1))))
            setter(openvino()[0].Model(results[-1:], [inner[at]]))
        branch.set_input(x.output(0), *inner)
        return branch.set_output(*results)

    assert {"w0": 1, "w1": 2}.items() <= subnormals(saved(tmp_path, build)).items()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('version="11"', 'version="7"', "IR version 7"),
        ('offset="0"', 'offset="4"', "truncated"),
        ('element_type="f32" shape="4', 'element_type="f7" shape="4', "unknown element type 'f7'"),
        ("<layers>", '<!ENTITY a "b"><layers>', "entities"),
        ('from-layer="0" from-port="0"', 'from-layer="2" from-port="2"', "cycle"),
    ],
)
def test_a_malformed_ir_is_refused(old, new, cause, tmp_path):
    path = WRITERS["openvino"](tmp_path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(LayerlagError, match=cause):
        scan(path)


def test_an_empty_constant_and_a_padded_one_are_read(tmp_path):
    library, op = openvino()
    x = op.parameter([4], np.float32, name="x")
    parts = [x, op.constant(np.zeros(0, np.float32), name="empty"), op.constant(decayed((4,)), name="w")]
    library.save_model(library.Model([op.concat(parts, 0)], [x]), path := tmp_path / "net.xml", False)
    values = path.with_suffix(".bin")
    values.write_bytes(values.read_bytes() + decayed((4,)).tobytes())
    path.write_text(path.read_text().replace('size="16"', 'size="32"'))
    assert 'size="1"' in path.read_text() and 'size="32"' in path.read_text()
    assert subnormals(path)["w"] == 3 and open_model(path).checkpoint.tensors["empty"].shape == (0,)


@pytest.mark.parametrize("typed", ["NET.XML", "NET.BIN"])
def test_upper_case_names_are_a_pair(typed, tmp_path):
    weights = np.full((8, 8), 1e-40, np.float32)
    path = saved(tmp_path, lambda op, x, stored: op.matmul(x, stored("w", weights), False, False))
    for file in (path, path.with_suffix(".bin")):
        file.rename(file.with_name(file.name.upper()))
    assert subnormals(tmp_path / typed) == {"w": 64}
