"""The lines that turn on flush-to-zero in each engine, for subnormals that no cleaning can remove."""

from layerlag.kernels.errors import LayerlagError

_RECIPES = {
    "onnxruntime": """\
import onnxruntime
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.set_denormal_as_zero", "1")
# Make this the first session in the process, and run it from the thread that made it:
# on any later session the option reaches the worker threads but not the caller.
session = onnxruntime.InferenceSession("model.onnx", options)""",
    "torch": """\
import torch
# Before the first tensor operation, on the thread that will run the model:
# worker threads keep the mode that they started with.
torch.set_flush_denormal(True)""",
    "mxnet": """\
from layerlag.probes import flush_to_zero
# MXNet 1.x has no switch, and its threads keep the mode that they started with, so load it and
# run its first operation here. With MXNET_ENGINE_TYPE=NaiveEngine, run the model in the block too.
with flush_to_zero():
    import mxnet
    (mxnet.nd.ones(1) + 1).wait_to_read()""",
}


def flush_recipe(engine: str) -> str:
    """Python source, with the catch about threads as a comment."""
    if engine not in _RECIPES:
        raise LayerlagError(
            f"There is no flush-to-zero recipe for {engine}. Choose from {', '.join(_RECIPES)}."
        )
    return _RECIPES[engine]
