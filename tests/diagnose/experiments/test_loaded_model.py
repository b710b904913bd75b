"""The child process that runs an empty or non-finite input."""

import multiprocessing
import os
import select
import signal

import numpy as np
import pytest

from layerlag.diagnose.engines.protocol import RunSettings
from layerlag.diagnose.experiments import loaded_model
from layerlag.diagnose.experiments.check_inputs import CheckInput
from layerlag.diagnose.experiments.loaded_model import ModelFiles, OnnxModel


@pytest.mark.parametrize("hangs", [False, True])
def test_the_child_ends_if_its_parent_is_killed(tmp_path, monkeypatch, hangs):
    class KillsItsParent(OnnxModel):
        def outputs(self, feeds):
            os.write(writer, str(os.getpid()).encode())
            os.kill(os.getppid(), signal.SIGKILL)
            if hangs:
                signal.pause()
            return [np.zeros(1 << 20)]  # more than a pipe holds

    monkeypatch.setattr(loaded_model, "_MOST_SECONDS_ON_A_RISKY_INPUT", 1 if hangs else 600)
    model = KillsItsParent(ModelFiles("onnxruntime", tmp_path), tmp_path, None, RunSettings())
    reader, writer = os.pipe()
    fork = multiprocessing.get_context("fork")
    (parent := fork.Process(target=model.accepts, args=[CheckInput("", {}, "nan")])).start()
    os.close(writer)
    child = int(os.read(reader, 20))
    has_ended = select.select([reader], [], [], 20)[0]  # the pipe closes when both processes have ended
    if not has_ended:
        os.kill(child, signal.SIGKILL)
    os.close(reader)
    parent.join()
    assert has_ended
