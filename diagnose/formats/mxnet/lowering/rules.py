"""Maps each MXNet operator to its rule: the function that translates it into ONNX nodes."""

import math
from collections.abc import Callable, Sequence

from layerlag.diagnose.formats.lowering import formulas
from layerlag.diagnose.formats.lowering.layer import LayerBuilder, Value
from layerlag.diagnose.formats.mxnet.lowering import elementwise, layers, shapes
from layerlag.diagnose.formats.mxnet.lowering.elementwise import binary, from_scalar, unary, with_scalar
from layerlag.diagnose.formats.mxnet.symbol import Attributes

Rule = Callable[[LayerBuilder, Attributes], Value | Sequence[Value]]


def _by_name(rules: dict[str, Rule]) -> dict[str, Rule]:
    """Expand keys that list an operator's names and aliases, separated by spaces."""
    return {name: rule for names, rule in rules.items() for name in names.split()}


# Elementwise functions whose ONNX name is the same but for a capital first letter.
_SAME_NAME = "softsign tanh exp log sqrt reciprocal abs sign floor ceil erf sin cos tan"
# Operators whose output has the shape of their first input.
SHAPE_KEEPING = _by_name(
    {
        "BatchNorm BatchNorm_v1 CuDNNBatchNorm _contrib_SyncBatchNorm": layers.batch_norm,
        "_contrib_BatchNormWithReLU": layers.batch_norm_relu,
        "SoftmaxOutput Softmax": layers.softmax_output,
        "LinearRegressionOutput MAERegressionOutput SVMOutput": unary(),
        "LogisticRegressionOutput": unary("Sigmoid"),
        "_copy identity BlockGrad stop_gradient Dropout MakeLoss make_loss _CrossDeviceCopy": unary(),
        "Cast cast amp_cast": elementwise.cast,
        "Activation": elementwise.activation,
        "LeakyReLU": elementwise.leaky_relu,
        "relu _npx_relu": unary("Relu"),
        "sigmoid _npx_sigmoid": unary("Sigmoid"),
        **{name: unary(name.title()) for name in _SAME_NAME.split()},
        "hard_sigmoid": elementwise.hard_sigmoid,
        "log2": lambda layer, _: layer.emit("Div", layer.emit("Log", layer.x), math.log(2)),
        "log10": lambda layer, _: layer.emit("Div", layer.emit("Log", layer.x), math.log(10)),
        "log1p": lambda layer, _: layer.emit("Log", layer.emit("Add", layer.x, 1.0)),
        "expm1": lambda layer, _: layer.emit("Sub", layer.emit("Exp", layer.x), 1.0),
        "round": elementwise.round_half_away,
        "SequenceMask": shapes.sequence_mask,
        "rsqrt": unary("Sqrt", "Reciprocal"),
        "square": lambda layer, _: layer.emit("Mul", layer.x, layer.x),
        "negative": unary("Neg"),
        "arcsin": unary("Asin"),
        "arccos": unary("Acos"),
        "arctan": unary("Atan"),
        "clip": elementwise.clip,
        "_contrib_div_sqrt_dim": lambda layer, _: layer.emit("Div", layer.x, math.sqrt(layer.x.shape[-1])),
        "_plus_scalar _PlusScalar _npi_add_scalar": with_scalar("Add"),
        "_minus_scalar _MinusScalar _npi_subtract_scalar": with_scalar("Sub"),
        "_rminus_scalar _RMinusScalar _npi_rsubtract_scalar": from_scalar("Sub"),
        "_mul_scalar _MulScalar _npi_multiply_scalar": with_scalar("Mul"),
        "_div_scalar _DivScalar _npi_true_divide_scalar": with_scalar("Div"),
        "_rdiv_scalar _RDivScalar _npi_rtrue_divide_scalar": from_scalar("Div"),
        "_power_scalar _PowerScalar": with_scalar("Pow"),
        "_rpower_scalar _RPowerScalar": from_scalar("Pow"),
        "_mod_scalar": with_scalar("Mod"),
        "_rmod_scalar": from_scalar("Mod"),
        "_hypot_scalar": with_scalar("Hypot"),
        "_maximum_scalar _MaximumScalar": elementwise.maximum_scalar,
        "_minimum_scalar _MinimumScalar": elementwise.minimum_scalar,
        "_equal_scalar": with_scalar("Equal"),
        "_not_equal_scalar": with_scalar("NotEqual"),
        "_greater_scalar": with_scalar("Greater"),
        "_greater_equal_scalar": with_scalar("GreaterOrEqual"),
        "_lesser_scalar": with_scalar("Less"),
        "_lesser_equal_scalar": with_scalar("LessOrEqual"),
        "InstanceNorm": layers.instance_norm,
        "GroupNorm": layers.group_norm,
        "LayerNorm": layers.layer_norm,
        "L2Normalization": layers.l2_normalization,
        "LRN": layers.lrn,
        "softmax softmin log_softmax": layers.softmax,
        "SoftmaxActivation": layers.softmax_activation,
        "reverse flip SequenceReverse": shapes.reverse,
    }
)

BINARY = _by_name(
    {
        "elemwise_add _plus _Plus _add _grad_add broadcast_add broadcast_plus _npi_add": binary("Add"),
        "elemwise_sub _minus _Minus _sub broadcast_sub broadcast_minus _npi_subtract": binary("Sub"),
        "elemwise_mul _mul _Mul broadcast_mul _npi_multiply": binary("Mul"),
        "elemwise_div _div _Div broadcast_div _npi_true_divide": binary("Div"),
        "_power _Power broadcast_power": binary("Pow"),
        "_mod broadcast_mod": binary("Mod"),
        "_hypot broadcast_hypot": binary("Hypot"),
        "_maximum _Maximum broadcast_maximum": binary("Max"),
        "_minimum _Minimum broadcast_minimum": binary("Min"),
        "_equal broadcast_equal": binary("Equal"),
        "_not_equal broadcast_not_equal": binary("NotEqual"),
        "_greater broadcast_greater": binary("Greater"),
        "_greater_equal broadcast_greater_equal": binary("GreaterOrEqual"),
        "_lesser broadcast_lesser": binary("Less"),
        "_lesser_equal broadcast_lesser_equal": binary("LessOrEqual"),
        "add_n ElementWiseSum": lambda layer, _: formulas.chain(layer, "Add", layer.inputs),
    }
)

RULES = SHAPE_KEEPING | BINARY
RULES |= _by_name(
    {
        "Convolution Convolution_v1": layers.convolution,
        "Deconvolution": layers.deconvolution,
        "FullyConnected": layers.fully_connected,
        "Embedding _contrib_SparseEmbedding": layers.embedding,
        "dot": layers.dot,
        "batch_dot _linalg_gemm2": layers.batch_dot,
        "Pooling Pooling_v1": layers.pooling,
        "_contrib_AdaptiveAvgPooling2D": layers.adaptive_average_pooling,
        "UpSampling": layers.upsampling,
        "_contrib_BilinearResize2D": layers.bilinear_resize,
        "RNN": layers.rnn,
        "_rnn_param_concat": lambda layer, _: formulas.concatenate(layer, layer.inputs, 0),
        "_contrib_box_nms _contrib_box_non_maximum_suppression": shapes.box_nms,
        "_contrib_box_decode": shapes.box_decode,
        "amp_multicast": lambda layer, _: layer.inputs,
        "where": elementwise.where,
        "Flatten flatten": lambda layer, _: layer.emit("Flatten", layer.x, axis=1),
        "Reshape reshape": shapes.reshape,
        "reshape_like": shapes.reshape_like,
        "expand_dims": shapes.expand_dims,
        "squeeze": shapes.squeeze,
        "transpose _np_transpose _npi_transpose": shapes.transpose,
        "SwapAxis swapaxes": shapes.swap_axes,
        "depth_to_space": shapes.block_rearrangement("DepthToSpace"),
        "space_to_depth": shapes.block_rearrangement("SpaceToDepth"),
        "Concat concat _npi_concatenate": shapes.concat,
        "stack": shapes.stack,
        "SliceChannel split _split_v2": shapes.split,
        "slice crop": shapes.slice_axes,
        "slice_axis": shapes.slice_axis,
        "slice_like": shapes.slice_like,
        "Crop": shapes.crop,
        "Pad pad": shapes.pad,
        "tile": shapes.tile,
        "repeat": shapes.repeat,
        "take": shapes.take,
        "broadcast_to": shapes.broadcast_to,
        "broadcast_axis broadcast_axes": shapes.broadcast_axis,
        "broadcast_like": shapes.broadcast_like,
        "_zeros": shapes.full(0.0),
        "_ones": shapes.full(1.0),
        "_full": shapes.full(None),
        "zeros_like": lambda layer, _: layer.full(layer.x.shape, 0.0),
        "ones_like": lambda layer, _: layer.full(layer.x.shape, 1.0),
        "_contrib_arange_like": shapes.arange_like,
        "_arange": shapes.arange,
        "sum sum_axis": shapes.reduction("ReduceSum"),
        "mean": shapes.reduction("ReduceMean"),
        "prod": shapes.reduction("ReduceProd"),
        "max max_axis": shapes.reduction("ReduceMax"),
        "min min_axis": shapes.reduction("ReduceMin"),
        "norm": shapes.norm,
        "topk": shapes.top_k,
        "one_hot": shapes.one_hot,
        "SequenceLast": shapes.sequence_last,
        "argmax": shapes.arg_reduction("ArgMax"),
        "argmin": shapes.arg_reduction("ArgMin"),
    }
)
