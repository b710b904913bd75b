"""The whole model's time on this host, as it is and flushed."""

from dataclasses import dataclass

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.onnxruntime.attribution import Profile
from layerlag.diagnose.engines.onnxruntime.engine import SessionRunner
from layerlag.diagnose.engines.onnxruntime.profile import profile
from layerlag.diagnose.engines.onnxruntime.sessions import Session
from layerlag.diagnose.engines.protocol import CannotRun, ModelEngine, Runner
from layerlag.diagnose.engines.registry import load_engine
from layerlag.diagnose.execution.memory import is_wide
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.subnormals.survey import Survey
from layerlag.kernels.fpmode import Flags
from layerlag.probes.timing import Ratio, time_paired

_SECONDS = 0.3


@dataclass(frozen=True)
class ModelTime:
    seconds: float
    slowdown: Ratio | None  # None where there was nothing for a flush to change
    read_a_subnormal: bool


@dataclass(frozen=True)
class Timing:
    """In ONNX Runtime, on one thread."""

    model: ModelTime
    profile: Profile
    session: Session


def time_in_onnxruntime(survey: Survey) -> Timing:
    """Raises CannotRun."""
    announce("Profiling in onnxruntime")
    ((layers, session),) = _profile(survey)
    as_is, flushed = (SessionRunner(session, survey.feeds, flush) for flush in (False, True))
    return Timing(_time(as_is, flushed, bool(survey.affected)), layers, session)


def time_side_by_side(slow: Survey, fast: Survey) -> tuple[Timing, Timing, Ratio]:
    """Both models in the same rounds, and the time of the first over that of the second. Raises CannotRun."""
    announce("Timing the two side by side")
    surveys = {"slow": slow, "fast": fast}
    profiles = dict(zip(surveys, _profile(slow, fast), strict=True))
    arms = {side: SessionRunner(profiles[side][1], surveys[side].feeds, flush=False).run for side in surveys}
    timings = time_paired(arms, budget=_SECONDS)
    first, second = (
        Timing(ModelTime(timings.seconds(side), None, False), *profiles[side]) for side in surveys
    )
    return first, second, timings.ratio("slow", "fast")


def time_in_engine(name: str, source: Source, feeds: Feeds, affected: bool) -> ModelTime | str:
    """Runs in that engine's worker. Returns the reason where the engine can't run the model."""
    announce(f"Timing in {name}")
    engine, model = load_engine(name), source.open()
    assert isinstance(engine, ModelEngine)
    try:
        as_is, flushed = (engine.prepare_model(model, feeds, flush) for flush in (False, True))
        return _time(as_is, flushed, affected)
    except CannotRun as error:
        return str(error)


def _profile(*surveys: Survey) -> list[tuple[Profile, Session]]:
    wide = any(is_wide(survey.plan.steps, survey.values) for survey in surveys)
    try:
        return profile(*((survey.plan.graph, survey.feeds) for survey in surveys), wide=wide)
    except MemoryError:  # the layers ran one by one, so there is a verdict to keep
        raise CannotRun("it ran out of memory") from None


def _time(as_is: Runner, flushed: Runner, affected: bool) -> ModelTime:
    read_a_subnormal = Flags.OPERAND in (as_is.flags() or Flags.NONE)
    if not (affected or read_a_subnormal):
        return ModelTime(
            time_paired({"as-is": as_is.run}, budget=_SECONDS / 2, min_rounds=2).seconds("as-is"), None, False
        )
    timings = time_paired({"as-is": as_is.run, "ftz": flushed.run}, budget=_SECONDS)
    return ModelTime(timings.seconds("as-is"), timings.ratio("as-is", "ftz"), read_a_subnormal)
