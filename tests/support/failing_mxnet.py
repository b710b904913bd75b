"""MXNet, with a fused graph that fails on purpose.

The variable FUSED_FAULT says where and how: "STAGE N EFFECT" makes the Nth call of that stage go wrong,
counted over the fused executors of one process since the variable last changed.
"""

import ctypes
import os
from collections import Counter
from functools import cache

import numpy as np

from layerlag.diagnose.engines import mxnet as real
from layerlag.diagnose.engines import registry
from layerlag.diagnose.engines.worker import current_worker

_calls = Counter()
if current_worker():  # MXNet takes seconds to start, and survives these faults, so only a crash replaces it
    registry.stop_workers = lambda _: None


def _goes_wrong(stage):
    """Raises or crashes if this call is the chosen one, or returns True if it should give wrong outputs."""
    fault = os.environ["FUSED_FAULT"]
    chosen, number, effect = fault.split()
    _calls[fault, stage] += 1
    if stage != chosen or _calls[fault, stage] != int(number):
        return False
    if effect == "crashes":
        ctypes.string_at(0)
    if effect == "raises":
        raise real._library().MXNetError("MXNetError: Check failed: !IsMKLDNNData()")
    return True


@cache
def _install():
    mx = real._library()
    bind = mx.sym.Symbol.bind

    def failing_bind(*arguments, **keywords):
        executor = bind(*arguments, **keywords)
        if os.environ["MXNET_SUBGRAPH_BACKEND"] != "NONE":
            _goes_wrong("bind")
            _make_fail(executor, mx)
        return executor

    mx.sym.Symbol.bind = failing_bind


def _make_fail(executor, mx):
    forward, monitors = executor.forward, []

    def failing_forward(**keywords):
        outputs = forward(**keywords)
        is_wrong = _goes_wrong("monitored" if monitors else "forward")
        return [mx.nd.array(np.flip(each.asnumpy())) for each in outputs] if is_wrong else outputs

    def set_monitor_callback(callback):
        monitors.append(callback)
        type(executor).set_monitor_callback(executor, callback)

    executor.forward, executor.set_monitor_callback = failing_forward, set_monitor_callback


class FailingMxnet(real.Mxnet):
    def load(self, job):
        _install()
        return super().load(job)


ENGINE = FailingMxnet()
