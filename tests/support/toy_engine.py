"""A whole engine in one file: chains of MatMul in NumPy.

It drops any column of weights that is all subnormal, so neither its count nor its causes are onnxruntime's.
"""

from contextlib import nullcontext

from layerlag.diagnose.engines.protocol import Engine, Instance
from layerlag.kernels.floatbits import SMALLEST_NORMAL, nonzero_below


class Chain(Instance):
    def __init__(self, graph):
        self.weights = [graph.constants[node.proto.input[1]].load().copy() for node in graph.nodes]
        for matrix in self.weights:
            matrix[:, nonzero_below(matrix, SMALLEST_NORMAL).all(axis=0)] = 0

    def infer(self, feeds):
        (x,) = feeds.values()
        for matrix in self.weights:
            x = sum(x[:, [index]] * row for index, row in enumerate(matrix))
        return [x]


class Toy(Engine):
    recipe = "toy.flush()"
    folds = False

    def device(self):
        return "CPU, a toy"

    def load(self, job):
        return nullcontext(Chain(job.graph()))


class NormedChain(Chain):
    """It stalls on weights that no other engine minds."""

    def infer(self, feeds):
        self.norms = [(matrix * matrix * matrix * matrix).sum() for matrix in self.weights]
        return super().infer(feeds)


class Norming(Toy):
    def load(self, job):
        return nullcontext(NormedChain(job.graph()))


ENGINE, NORMING = Toy(), Norming()


def with_recipe(recipe):
    engine = Toy()
    engine.recipe = f"from layerlag.kernels.fpmode import *\n{recipe}"
    return engine


FLUSHING = with_recipe("set_flush(Flush.ON)")
FORGETFUL = with_recipe("with flush_mode(Flush.ON): pass")
