"""Estimates for LSTM, GRU and RNN layers, from their states at every step."""

import numpy as np
import onnx

from layerlag.diagnose.execution.steps import Call
from layerlag.diagnose.subnormals.counting.estimates import activation_ops
from layerlag.diagnose.subnormals.counting.matrices import count_product

# The elementwise multiplies that mix a state with its gates.
_STATE_MULTIPLIES = 2


def estimate_recurrent(call: Call, lanes: int, budget: int) -> float:
    """The input and state products of each direction, and the gates' activations."""
    x, input_weights, state_weights, biases = (call.operand(index) for index in range(4))
    rows, states = x.reshape(-1, x.shape[-1]), _states(call)
    total = 0.0
    for direction, (inputs, recurrence) in enumerate(zip(input_weights, state_weights, strict=True)):
        # Each step's own output stands in for the previous one, which has the same channels dead.
        state = states[:, direction].reshape(-1, states.shape[-1])
        total += count_product(rows, inputs.T, lanes, budget, packed=True)
        total += count_product(state, recurrence.T, lanes, budget, packed=True)
        gates = rows @ inputs.T.astype(np.float64) + state @ recurrence.T.astype(np.float64)
        if biases is not None:
            gates += biases[direction].reshape(2, -1).sum(axis=0)
        total += activation_ops("Sigmoid", gates.astype(np.float32), lanes)
        total += activation_ops("Tanh", state, lanes) * (call.step.op_type == "LSTM")
        total += _STATE_MULTIPLIES * activation_ops("Mul", state, lanes)
    return total


def _states(call: Call) -> np.ndarray:
    """[step, direction, batch, hidden]. A model that wants only the last is asked for all of them."""
    node = call.step.proto
    if node.output[0]:
        return call.outputs[node.output[0]]
    whole = onnx.NodeProto()
    whole.CopyFrom(node)
    whole.output[:] = ["states"]
    return call.executor.run(whole, call.values).outputs["states"]
