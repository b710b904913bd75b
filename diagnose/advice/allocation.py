"""What allocating buffers on every pass costs, against reusing them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from rich.filesize import decimal

from layerlag.diagnose.advice.excerpts import whole_model
from layerlag.diagnose.advice.outcome import Outcome, result_of, worthwhile_saving
from layerlag.diagnose.advice.stopwatch import Stopwatch, checked_error, experiment, infer, running
from layerlag.diagnose.base.wording import duration
from layerlag.diagnose.engines.onnxruntime.sessions import session_options
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.report.explanation import BufferCost

_CODE = "allocation"
_MOST_BYTES = 64 << 20
# Outputs are worth a trial where writing them takes this share of the model.
_COSTLY_OUTPUTS = 0.1
# An allocator recycles smaller blocks, so binding them would time only the call from Python.
_LEAST_OUTPUT_BYTES = 128 << 10


def buffer_cost(lab: Stopwatch) -> BufferCost | None:
    """The price that an engine with no memory pool pays. Only the first 64 MB are written."""
    model, sizes = lab.model, list[int]()
    room = _MOST_BYTES
    for reading in model.survey.readings:
        if reading.work.bytes and model.profile.seconds.get(reading.step.layer):
            sizes.append(min(sum(map(model.size_in_bytes, reading.step.writes)), room))
            room -= sizes[-1]
    if not any(sizes):
        return None
    pool = np.ones(max(sizes), np.uint8)

    def reuse() -> None:
        for size in sizes:
            pool[:size].fill(1)

    def allocate() -> None:
        for size in sizes:
            buffer = np.empty(size, np.uint8)
            buffer.fill(0)
            buffer.fill(1)

    timings = lab.race(allocate, reuse)
    return BufferCost(
        bytes=sum(sizes), reused_seconds=timings.seconds("after"), fresh_seconds=timings.seconds("before")
    )


def engine_pool(lab: Stopwatch, buffers: BufferCost | None) -> Iterator[Outcome]:
    """The engine reuses its buffers unless it is told not to, so this is never advice."""
    if not (lab.thorough and buffers and lab.affords_whole_model()):
        return
    window, options = whole_model(lab.model), session_options()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    with lab.session(window) as pooled, lab.session(window, options=options) as unpooled:
        error = checked_error(infer(pooled, window.feeds), infer(unpooled, window.feeds))
        timings = lab.race(lambda: infer(pooled, window.feeds), lambda: infer(unpooled, window.feeds))
    trial = experiment(_CODE, "turning the engine's memory pool off", [], "model", timings, error)
    observation = (
        f"Writing {decimal(buffers.bytes)} of layer outputs takes {duration(buffers.fresh_seconds)} "
        f"in new, zero-filled buffers and {duration(buffers.reused_seconds)} in reused ones (measured)."
    )
    yield Outcome(
        kind="runtime",
        code=_CODE,
        observation=observation,
        result=result_of(trial, "the whole model"),
        experiments=[trial],
    )


def fresh_outputs(lab: Stopwatch) -> Iterator[Outcome]:
    """The pool doesn't cover the arrays that a run returns."""
    model = lab.model
    outputs = model.plan.graph.outputs
    size = sum(map(model.size_in_bytes, outputs))
    costly = size >= max(
        _LEAST_OUTPUT_BYTES, _COSTLY_OUTPUTS * model.seconds * model.machine.gb_per_second * 1e9
    )
    if not (
        costly and all(model.dtype(name).kind in "fiub" for name in outputs) and lab.affords_whole_model()
    ):
        return
    window = whole_model(model)
    with lab.session(window) as session:
        expected = infer(session, window.feeds)
        kept = {name: np.empty_like(value) for name, value in zip(outputs, expected, strict=True)}
        bound = _bound_run(session, window.feeds, kept)
        bound()
        error = checked_error(expected, list(kept.values()))
        timings = lab.race(lambda: infer(session, window.feeds), bound)
    trial = experiment(_CODE, "reusing the output arrays", [], "model", timings, error)
    yield Outcome(
        kind="runtime",
        code=_CODE,
        observation=f"Each run returns {decimal(size)} in new arrays.",
        result=result_of(trial, "the whole model"),
        fix="Bind the outputs to arrays that you keep, with session.io_binding().",
        saved=worthwhile_saving(trial, model.seconds),
        quiet=True,
        experiments=[trial],
    )


def _bound_run(session: Any, feeds: Feeds, outputs: Feeds) -> Callable[[], None]:
    with running():
        binding = session.io_binding()
        for spec in session.get_inputs():
            binding.bind_cpu_input(spec.name, feeds[spec.name])
        for name, array in outputs.items():
            binding.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def run() -> None:
        with running():
            session.run_with_iobinding(binding)

    return run
