"""Each MXNet operator's rule. To add an operator, write a rule and list it here."""

from collections.abc import Callable, Sequence

from layerlag.diagnose.lowering.layer import Layer, Value
from layerlag.diagnose.lowering.mxnet import detection, elementwise, linear, normalization, recurrent, shapes
from layerlag.diagnose.lowering.mxnet.elementwise import binary, from_scalar, unary, with_scalar
from layerlag.diagnose.lowering.mxnet.symbol import Options

Rule = Callable[[Layer, Options], Value | Sequence[Value]]


def _by_name(rules: dict[str, Rule]) -> dict[str, Rule]:
    """A key lists the names that the operator has had."""
    return {name: rule for names, rule in rules.items() for name in names.split()}


# These return the shape of their first input.
SHAPE_KEEPING = _by_name(
    {
        "BatchNorm BatchNorm_v1 CuDNNBatchNorm _contrib_SyncBatchNorm": normalization.batch_norm,
        "_contrib_BatchNormWithReLU": normalization.batch_norm_relu,
        "SoftmaxOutput Softmax": normalization.softmax_output,
        "LinearRegressionOutput MAERegressionOutput SVMOutput": unary(),
        "LogisticRegressionOutput": unary("Sigmoid"),
        "_copy identity BlockGrad stop_gradient Dropout MakeLoss make_loss _CrossDeviceCopy": unary(),
        "Cast cast amp_cast": elementwise.cast,
        "Activation": elementwise.activation,
        "LeakyReLU": elementwise.leaky_relu,
        "relu": unary("Relu"),
        "sigmoid": unary("Sigmoid"),
        "hard_sigmoid": elementwise.hard_sigmoid,
        "softsign": unary("Softsign"),
        "tanh": unary("Tanh"),
        "exp": unary("Exp"),
        "log": unary("Log"),
        "log2": elementwise.logarithm(2),
        "log10": elementwise.logarithm(10),
        "sqrt": unary("Sqrt"),
        "rsqrt": unary("Sqrt", "Reciprocal"),
        "square": elementwise.square,
        "reciprocal": unary("Reciprocal"),
        "negative": unary("Neg"),
        "abs": unary("Abs"),
        "sign": unary("Sign"),
        "floor": unary("Floor"),
        "ceil": unary("Ceil"),
        "erf": unary("Erf"),
        "sin": unary("Sin"),
        "cos": unary("Cos"),
        "tan": unary("Tan"),
        "arcsin": unary("Asin"),
        "arccos": unary("Acos"),
        "arctan": unary("Atan"),
        "clip": elementwise.clip,
        "_contrib_div_sqrt_dim": elementwise.div_sqrt_dim,
        "_plus_scalar _PlusScalar": with_scalar("Add"),
        "_minus_scalar _MinusScalar": with_scalar("Sub"),
        "_rminus_scalar _RMinusScalar": from_scalar("Sub"),
        "_mul_scalar _MulScalar": with_scalar("Mul"),
        "_div_scalar _DivScalar": with_scalar("Div"),
        "_rdiv_scalar _RDivScalar": from_scalar("Div"),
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
        "InstanceNorm": normalization.instance_norm,
        "GroupNorm": normalization.group_norm,
        "LayerNorm": normalization.layer_norm,
        "L2Normalization": normalization.l2_normalization,
        "LRN": normalization.lrn,
        "softmax softmin log_softmax": normalization.softmax,
        "SoftmaxActivation": normalization.softmax_activation,
        "reverse flip SequenceReverse": shapes.reverse,
    }
)

BINARY = _by_name(
    {
        "elemwise_add _plus _Plus _add _grad_add broadcast_add broadcast_plus": binary("Add"),
        "elemwise_sub _minus _Minus _sub broadcast_sub broadcast_minus": binary("Sub"),
        "elemwise_mul _mul _Mul broadcast_mul": binary("Mul"),
        "elemwise_div _div _Div broadcast_div": binary("Div"),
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
        "add_n ElementWiseSum": elementwise.add_n,
    }
)

RULES = SHAPE_KEEPING | BINARY
RULES |= _by_name(
    {
        "Convolution Convolution_v1": linear.convolution,
        "Deconvolution": linear.deconvolution,
        "FullyConnected": linear.fully_connected,
        "Embedding _contrib_SparseEmbedding": linear.embedding,
        "dot": linear.dot,
        "batch_dot _linalg_gemm2": linear.batch_dot,
        "Pooling Pooling_v1": linear.pooling,
        "_contrib_AdaptiveAvgPooling2D": linear.adaptive_average_pooling,
        "UpSampling": linear.upsampling,
        "_contrib_BilinearResize2D": linear.bilinear_resize,
        "RNN": recurrent.rnn,
        "_rnn_param_concat": recurrent.parameter_concat,
        "_contrib_box_nms _contrib_box_non_maximum_suppression": detection.box_nms,
        "where": elementwise.where,
        "Flatten flatten": shapes.flatten,
        "Reshape reshape": shapes.reshape,
        "reshape_like": shapes.reshape_like,
        "expand_dims": shapes.expand_dims,
        "squeeze": shapes.squeeze,
        "transpose": shapes.transpose,
        "SwapAxis swapaxes": shapes.swap_axes,
        "depth_to_space": shapes.blocks("DepthToSpace"),
        "space_to_depth": shapes.blocks("SpaceToDepth"),
        "Concat concat": shapes.concat,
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
        "_zeros": shapes.filled(0.0),
        "_ones": shapes.filled(1.0),
        "_full": shapes.filled(None),
        "zeros_like": shapes.filled_like(0.0),
        "ones_like": shapes.filled_like(1.0),
        "_arange": shapes.arange,
        "sum sum_axis": shapes.reduction("ReduceSum"),
        "mean": shapes.reduction("ReduceMean"),
        "prod": shapes.reduction("ReduceProd"),
        "max max_axis": shapes.reduction("ReduceMax"),
        "min min_axis": shapes.reduction("ReduceMin"),
        "norm": shapes.norm,
        "argmax": shapes.position_of("ArgMax"),
        "argmin": shapes.position_of("ArgMin"),
    }
)
