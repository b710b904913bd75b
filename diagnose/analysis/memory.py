"""Refuses a run whose activations can't fit, before anything is allocated."""

import math

from layerlag.diagnose.analysis.plan import Plan
from layerlag.diagnose.analysis.shapes import infer_values
from layerlag.diagnose.formats.limits import MAX_ACTIVATION_BYTES
from layerlag.diagnose.graph import Feeds, InputSpec
from layerlag.kernels.errors import LayerlagError


def check_activation_sizes(plan: Plan, feeds: Feeds) -> None:
    inputs = [InputSpec(name, value.dtype, value.shape) for name, value in feeds.items()]
    values = infer_values(plan.graph, plan.constants, inputs)
    for node in plan.graph.nodes:
        for value in (values[name] for name in node.proto.output if name in values):
            shape = [length or 1 for length in value.shape or ()]
            if (size := math.prod(shape) * value.dtype.itemsize) > MAX_ACTIVATION_BYTES:
                raise LayerlagError(
                    f"Layer {node.layer} would make a {size / 2**30:,.0f} GiB value of shape {shape}, "
                    "and the "
                    f"limit is {MAX_ACTIVATION_BYTES >> 30} GiB. Use a smaller --shape or --input."
                )
