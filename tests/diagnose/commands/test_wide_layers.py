"""The measurements of a diagnosis hold a few of the widest activation, not dozens."""

import sys

import numpy as np
import pytest

from support.networks import Net, decayed, normal
from support.scripts import run_script

SIDE = 1100
WIDEST = 16 * SIDE * SIDE * 4


@pytest.mark.skipif(sys.platform != "linux", reason="it resets the peak through /proc")
def test_memory_follows_the_widest_layer(tmp_path):
    net = Net(np.zeros((1, 1, SIDE, SIDE), np.float32))
    net.add("stem", "Conv", decayed(normal(16, 1, 1, 1), 0)).add("relu", "Relu")
    net.batchnorm("norm", np.ones(16, np.float32), normal(16)).add("mix", "Conv", normal(16, 16, 1, 1))
    (tmp_path / "net.onnx").write_bytes(net.add("pool", "GlobalAveragePool").proto().SerializeToString())
    script = """
        import re
        from pathlib import Path
        from layerlag.diagnose.diagnosis.measuring import Measurements, measure_further, time_in
        from layerlag.diagnose.subnormals.analysis import open_analysis
        from layerlag.diagnose.engines import worker
        from layerlag.diagnose.execution.options import Options
        from layerlag.diagnose.formats.source import FileSource
        from layerlag.probes.machine import host_machine

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) << 10

        worker._serving = "onnxruntime", None
        options, machine = Options(), host_machine()
        analysis = open_analysis(FileSource(Path("net.onnx")), options)
        counted = analysis.count(analysis.opened.samples(options), 16)
        Path("/proc/self/clear_refs").write_text("5")
        before = peak()
        measured = Measurements()
        with counted.deployed(timed=True) as engine:
            time_in(counted, engine, measured)
        measure_further(counted, options, machine, measured)
        assert measured.times and "did not rerun" in str(measured.notes), measured.notes
        print(peak() - before)
    """
    assert int(run_script(script, cwd=tmp_path).stdout) < 4 * WIDEST
