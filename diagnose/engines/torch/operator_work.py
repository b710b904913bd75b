"""Estimates a torch operator's FLOPs, bytes and cycles from the shapes of its operands."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from layerlag.diagnose.engines.protocol import OperatorWork

# The cost of dispatching to a kernel and allocating its output, and of making a view, which needs neither.
_OPERATOR_CYCLES, _VIEW_CYCLES = 6_000, 2_000
# A convolution chooses a kernel on every call. A recurrent layer has a set-up cost and a cost per time step.
_CONVOLUTION_CYCLES, _RECURRENT_CYCLES, _STEP_CYCLES = 30_000, 300_000, 8_000
# On every call, a convolution also converts each of its weights and activations to its kernel's layout.
_WEIGHT_CYCLES, _REORDER_CYCLES = 6.5, 1.5
# The autograd engine's cost for each operator with "backward" in its name.
_BACKWARD_CYCLES = 150_000
# The cost of each value that is read or written. Pooling costs more, as its loop is not vectorised.
_VALUE_CYCLES, _POOLING_CYCLES = 0.12, 12.0
# These operators evaluate a polynomial or a root, so each value costs more.
_FUNCTIONS, _FUNCTION_CYCLES = (
    ("exp", "erf", "gelu", "log", "sigmoid", "silu", "softmax", "sqrt", "tanh"),
    0.3,
)
# Operators that read only the values that they return.
_SELECTIONS = ("embedding", "_embedding_bag", "index", "gather", "take")
# Fused operators, and about how many simple operators each of them calls.
_FUSED_TRANSFORMERS, _FUSED_OPERATORS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd"), 30
_MATRIX_PRODUCTS = ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation")
_INNER_PRODUCTS = ("_cdist_forward", "_euclidean_dist", "_int_mm", "_weight_int8pack_mm", "_grouped_mm")
_QUANTISED_GATES = {"quantized_lstm": 4, "quantized_gru": 3}


def operator_work(
    operator: str, args: Sequence[Any], read: list[Any], stored: list[Any], written: list[Any]
) -> OperatorWork:
    """Estimates FLOPs, bytes and cycles. `stored` are the module's own tensors among those in `read`."""
    if not written:
        return OperatorWork(cycles=_VIEW_CYCLES)
    if operator.startswith(_SELECTIONS) and not any(word in operator for word in ("backward", "add", "put")):
        read, stored = written, []
    products = multiply_adds(operator, args, written)
    touched = [*read, *written]
    each = _FUNCTION_CYCLES if operator.rstrip("_").endswith(_FUNCTIONS) else _VALUE_CYCLES
    each = _POOLING_CYCLES if "_pool" in operator else each
    cycles = _OPERATOR_CYCLES + each * sum(item.numel() for item in touched)
    cycles += _BACKWARD_CYCLES * ("backward" in operator)
    if operator.startswith("convolution"):  # each input window is gathered once, for all the filters
        weights = args[2 if "backward" in operator else 1]
        cycles += _CONVOLUTION_CYCLES + products / max(len(weights), 1) + _WEIGHT_CYCLES * weights.numel()
        cycles += _REORDER_CYCLES * sum(item.numel() for item in touched)
    elif operator.startswith(("mkldnn_rnn_layer", "quantized_lstm", "quantized_gru")):
        cycles += _RECURRENT_CYCLES + _STEP_CYCLES * len(args[0])
    elif operator in _FUSED_TRANSFORMERS:
        cycles += _FUSED_OPERATORS * _OPERATOR_CYCLES
    largest = max(item.numel() for item in touched)
    flops = 2 * (products or _other_products(operator, args, written)) or largest
    return OperatorWork(flops, products, _bytes(touched), _bytes(stored), cycles)


def multiply_adds(operator: str, args: Sequence[Any], written: Sequence[Any]) -> int:
    """The multiply-adds of a matrix product, convolution, attention or recurrent layer, and otherwise 0.

    An unknown operator gets 0 too. That understates the time without stalls, so it can't hide a slowdown.
    """
    tensors = [item for item in args if isinstance(item, torch.Tensor)]
    if not tensors or any(item.is_nested for item in tensors):
        return 0
    x, backward = tensors[0], "backward" in operator
    if operator in _MATRIX_PRODUCTS:
        first, second = tensors[-2:]
        return first.numel() * (second.shape[-1] if second.dim() > 1 else 1)
    if operator in ("convolution", "_convolution"):
        return (x if args[6] else written[0]).numel() * math.prod(args[1].shape[1:])
    if operator == "convolution_backward":
        return (args[1] if args[7] else x).numel() * math.prod(args[2].shape[1:]) * sum(args[10][:2])
    if operator.startswith("_scaled_dot_product"):
        query, key = tensors[backward : backward + 2]
        return query.numel() * key.shape[-2] * (5 if backward else 2)
    if operator.startswith("mkldnn_rnn_layer"):
        return math.prod(x.shape[:-1]) * (args[1].numel() + args[2].numel()) * (1 + backward)
    if operator in _FUSED_TRANSFORMERS:
        weights = sum(item.numel() for item in tensors if item.dim() == 2 and x.shape[-1] in item.shape)
        return math.prod(x.shape[:-1]) * weights + 2 * x.numel() * x.shape[-2]
    if operator.startswith("linear") and x.dim():  # a quantised layer: an int8 product counts as a quarter
        return x.numel() * written[0].shape[-1] // 4
    return 0


def _other_products(operator: str, args: Sequence[Any], written: Sequence[Any]) -> int:
    """The multiply-adds of kernels whose speed is unknown. They are added to the FLOPs only."""
    x, outputs = args[0] if args else None, written[0].numel()
    if operator in _FUSED_TRANSFORMERS and args[0].is_nested:  # torch turns a padded batch into this
        lengths = args[0]._nested_tensor_size()[:, 0].tolist()
        weights = sum(item.numel() for item in args if isinstance(item, torch.Tensor) and item.dim() == 2)
        return sum(length * (weights + 2 * length * args[0].size(-1)) for length in lengths)
    if not isinstance(x, torch.Tensor) or x.is_nested:
        return 0
    if operator == "_trilinear":
        return outputs * math.prod(args[1].shape[1:])
    if operator in _INNER_PRODUCTS:
        return outputs * x.shape[-1]
    if operator.startswith("conv") and isinstance(packed := args[1], torch.ScriptObject):
        return (x.numel() if "transpose" in operator else outputs) * math.prod(packed.weight().shape[1:]) // 4
    if operator in _QUANTISED_GATES and isinstance(args[2], list) and x.dim() == 3:
        cells, hidden, width = len(written[1]), written[1].shape[-1], written[0].shape[-1]
        first = width // hidden  # the cells of the first layer, one for each direction
        inputs = first * x.shape[-1] + (cells - first) * width + cells * hidden
        return math.prod(x.shape[:-1]) * _QUANTISED_GATES[operator] * hidden * inputs // 4
    return 0


def _bytes(tensors: Sequence[Any]) -> int:
    return sum(item.numel() * item.element_size() for item in tensors)
