"""The suites. Each module has `run(plan) -> Results`, and is imported only when it runs."""

from importlib import import_module

from layerlag.diagnose.bench.plan import Plan, Results

SUITES = ("conv", "depthwise", "backward-filter", "sparse", "tune", "census")


def run_suite(name: str, plan: Plan) -> Results:
    """Raises NothingToMeasure."""
    return import_module(f"{__name__}.{name.replace('-', '_')}").run(plan)
