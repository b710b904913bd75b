"""`clean` on a layer that is larger than the memory it may add."""

import sys

import numpy as np
import pytest

from layerlag.diagnose.formats.mxnet import params

from support.caffe_files import write_net
from support.mxnet_files import write_symbol
from support.networks import SUBNORMAL, Net, normal
from support.scripts import run_script

OUTPUTS, INPUTS = 8192, 4096  # 134 MB


def as_onnx(folder, weights):
    return Net(normal(1, INPUTS)).add("fc", "Gemm", weights, transB=1).save(folder)


def as_mxnet(folder, weights):
    options = {"num_hidden": str(OUTPUTS), "no_bias": "True"}
    write_symbol(folder / "net-symbol.json", [("FullyConnected", "fc", "data fc_weight", options)])
    params.save(folder / "net-0000.params", {"arg:fc_weight": weights})
    return folder / "net-0000.params"


def as_caffe(folder, weights):
    options = f"inner_product_param {{ num_output: {OUTPUTS} bias_term: false }}"
    return write_net(folder, (1, INPUTS), [("InnerProduct", "data", options, [weights])])[1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("write", [as_onnx, as_mxnet, as_caffe])
def test_the_caller_and_its_worker_stay_under_300_mb(tmp_path, write):
    weights = np.tile(normal(16, INPUTS), (OUTPUTS // 16, 1))
    weights[[0, 5000, -1]] = SUBNORMAL
    path = write(tmp_path, weights)
    done = run_script(f"""
        import re, pathlib, psutil
        from layerlag.diagnose import clean
        report = clean({str(path)!r}, {str(path.with_stem("out-0000"))!r}, shape=(1, {INPUTS}))
        processes = [psutil.Process(), *psutil.Process().children()]
        states = [pathlib.Path(f"/proc/{{process.pid}}/status").read_text() for process in processes]
        peak = sum(int(re.search(r"VmHWM:\\s*(\\d+)", state)[1]) for state in states) * 1024
        print(len(processes), report.changes[0].values, report.summary.subnormal_ops_after, peak)
    """)
    *counts, peak = map(int, done.stdout.split())
    assert counts == [2, 3 * INPUTS, 0]
    assert peak < 300e6
    for file in tmp_path.iterdir():
        file.unlink()
