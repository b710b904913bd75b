"""The inputs on which a cleaned model must match the original, and its outputs on them."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerlag.diagnose.analysis.outputs import GENERATED
from layerlag.diagnose.analysis.study import Subject
from layerlag.diagnose.analysis.survey import survey
from layerlag.diagnose.engines.onnxruntime import SessionRunner
from layerlag.diagnose.engines.ort_session import Session, open_session, write_model
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.graph import Feeds
from layerlag.diagnose.inputs import Sample, generate_like
from layerlag.diagnose.progress import tracked
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.isa import host_lanes


def generated_inputs(like: Sample) -> list[Sample]:
    """Inputs that no search uses. The first has the scale of `like`."""
    return [
        replace(generate_like(like, seed, scale), source=name)
        for seed, (name, scale) in enumerate(GENERATED.items(), 1000)
    ]


def model_outputs(subject: Subject, samples: Sequence[Sample]) -> list[list[Any] | None]:
    """Each sample's outputs from the whole optimised model; None where the model refuses the sample."""
    by_shape: defaultdict[tuple, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        by_shape[tuple(value.shape for value in sample.feeds.values())].append(index)
    outputs: list[list[Any] | None] = [None] * len(samples)
    for indices in by_shape.values():
        session = _session(subject, samples[indices[0]].feeds)
        for index in tracked(indices, "Comparing outputs"):
            runner = SessionRunner(session, samples[index].feeds, flush=False)
            with contextlib.suppress(CannotRun):
                runner.run()
                outputs[index] = runner.outputs()
    return outputs


def _session(subject: Subject, feeds: Feeds) -> Session:
    """With every branch, since another input may take another; failing that, with the layers that run."""
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(CannotRun):
            return open_session(write_model(subject.lowered(feeds).graph, Path(folder)))
        try:
            return open_session(
                write_model(survey(subject.plan(feeds), feeds, host_lanes()).plan.graph, Path(folder))
            )
        except CannotRun as error:
            raise LayerlagError(
                f"{subject.source.name}: onnxruntime can't load the whole model ({error}), "
                "so outputs can't be compared."
            ) from None
