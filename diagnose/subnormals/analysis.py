"""Chooses how to count a model's stalls, the instructions that take an Intel CPU's slow path on a subnormal.

GraphAnalysis simulates onnxruntime's kernels on an ONNX graph. RunAnalysis needs no graph: the model's own
engine (runtime) runs it, and the hardware counts each operator.
"""

from layerlag.diagnose.engines.registry import load_engine
from layerlag.diagnose.engines.runner import can_trap
from layerlag.diagnose.execution.opened_model import OpenedModel, open_for_engine
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.subnormals.counted_model import (
    Analysis,
)
from layerlag.diagnose.subnormals.graph_analysis import ExportAnalysis, ForeignEngineAnalysis, GraphAnalysis
from layerlag.diagnose.subnormals.run_analysis import ModuleAnalysis, NativeFileAnalysis


def open_analysis(source: Source, options: Options, engine: str | None = None) -> Analysis:
    """Opens the model for `engine`, which by default is the engine that gives the verdict."""
    return choose_analysis(open_for_engine(source, options, engine=engine))


def choose_analysis(opened: OpenedModel, by_runs: bool | None = None) -> Analysis:
    """Picks the analysis. A torch module allows both kinds, and gets a RunAnalysis if `by_runs` is true.

    `by_runs` defaults to whether this machine can count stalls in hardware.
    """
    if opened.network.native_graph:
        return NativeFileAnalysis(opened)
    if opened.simulated:
        return GraphAnalysis(opened)
    if load_engine(opened.engine).records and (can_trap() if by_runs is None else by_runs):
        return ModuleAnalysis(opened)
    return ExportAnalysis(opened) if opened.engine == opened.source.engine else ForeignEngineAnalysis(opened)
