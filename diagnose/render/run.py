"""The words that both forms of the report of `run` use."""

from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.report.run import Place, RunSummary


def run_verdict(summary: RunSummary) -> str:
    if summary.basis == "unwatched":
        return "No count: the program could not be watched."
    if summary.subnormal_ops is None:
        return "No count: part of the program could not be watched, and the rest showed no stall."
    figure = counted(summary.subnormal_ops, "subnormal operation")
    if summary.margin is None:
        verdict = f"{figure}, counted in hardware"
    elif summary.subnormal_ops:
        verdict = f"About {figure} (±{summary.margin:,}), estimated from a sample"
    else:
        verdict = "No subnormal operation in a sample of the run, which may miss a few"
    return verdict + (", in the part that could be watched." if summary.basis == "partial" else ".")


def run_basis(summary: RunSummary) -> str:
    return "counted" if summary.margin is None else "estimated"


def library_name(place: Place) -> str:
    return place.library.rpartition("/")[2] if place.library else "generated code"
