"""Uses an installed layerlag as a user would, with no test dependency but pytest. See .ci/installs."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx import helper, numpy_helper
from PIL import Image

PLUGIN_TESTS = """
import numpy as np, pytest

def test_fast(layerlag):
    layerlag.assert_fast("clean.onnx")

def test_slow(layerlag):
    layerlag.assert_fast("net.onnx")

@pytest.mark.no_subnormals
@pytest.mark.parametrize("value", [1, 1e-40])
def test_marked(value):
    np.full(64, value, np.float32) * np.float32(0.5)
"""


def run(command: str, code: int, *phrases: str) -> str:
    program, *arguments = command.split()
    done = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments], capture_output=True, text=True
    )
    said = done.stdout + done.stderr
    assert done.returncode == code, f"`{command}` exited {done.returncode}, not {code}:\n{said}"
    assert all(phrase in said for phrase in phrases), f"`{command}` did not say {phrases}:\n{said}"
    assert "Traceback" not in said and "Unexpected" not in said and "Warning" not in said, said
    return done.stdout


def write_files() -> None:
    weights = np.random.default_rng(0).standard_normal((16, 3, 3, 3)).astype(np.float32)
    weights[::2] *= np.float32(1e-40)
    x, y = (helper.make_tensor_value_info(name, 1, [1, n, 32, 32]) for name, n in (("x", 3), ("y", 16)))
    node = helper.make_node("Conv", ["x", "filters"], ["y"], name="stem", pads=[1] * 4)
    graph = helper.make_graph([node], "net", [x], [y], [numpy_helper.from_array(weights, "filters")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "net.onnx")
    safetensors.numpy.save_file({"filters": weights}, "net.safetensors")
    Image.effect_noise((40, 40), 50).save("photo.png")
    Path("test_plugin.py").write_text(PLUGIN_TESTS)


def check_command_line() -> None:
    run("layerlag --version", 0, "layerlag 0")
    run("layerlag --help", 0, "diagnose")
    run("layerlag diagnose --help", 0, "--target")
    run("layerlag diagnose", 2, "MODEL")
    run("layerlag clean net.onnx", 2, "Missing option")
    run("layerlag scan net.onnx --fail-on never", 2, "never")
    run("layerlag scan absent.onnx", 2, "does not exist")


def check_commands() -> None:
    run("layerlag scan net.onnx net.safetensors", 1, "filters")
    run("layerlag scan net.onnx --fail-on problem", 0, "filters")
    report = run("layerlag diagnose net.onnx --input photo.png --json --html page.html", 1)
    assert json.loads(report)["causes"][0]["tensor"] == "filters" and "stem" in Path("page.html").read_text()
    Path("report.json").write_text(report)
    run("layerlag report report.json --trace trace.json", 0, "filters")
    run("layerlag clean net.onnx -o clean.onnx", 0, "filters")
    run("layerlag diagnose clean.onnx", 0, "measured")
    run("layerlag optimize net.onnx -o fast.onnx --markdown summary.md", 0, "fast.onnx")
    run("layerlag diagnose fast.onnx --baseline report.json", 0, "No regression")
    run("layerlag demo", 0, "stage1_unit1_relu1_gamma")


def check_plugin() -> None:
    run("pytest -q --tb=line --layerlag test_plugin.py", 1, "2 failed, 2 passed", "projected slowdown")


if __name__ == "__main__":
    write_files()
    check_command_line()
    check_commands()
    check_plugin()
