"""Small MXNet graphs, one or more for each operator. `S` is `mxnet.symbol` and `x` the input."""

IMAGE = (2, 4, 9, 11)
LINE = (2, 4, 13)
VOLUME = (1, 2, 5, 6, 7)
ROWS = (3, 8)
SEQUENCE = (5, 2, 6)

CASES = {}


def case(name, build, shape=IMAGE):
    assert name not in CASES
    CASES[name] = build, shape


def operator(op, shape=IMAGE, /, prepare=lambda S, x: (x,), **options):
    """The operator `op` on the operands that `prepare` makes of the input."""

    def build(S, x):
        home = S._internal if op.startswith("_") else S
        function = getattr(S.contrib, op[9:]) if op.startswith("_contrib_") else getattr(home, op)
        return function(*prepare(S, x), **options)

    settings = ",".join(f"{key}={value}" for key, value in options.items())
    case(f"{op}({settings})on{shape}".replace(" ", ""), build, shape)


def positive(S, x):
    return (S.abs(x) + 0.5,)


def in_float64(S, x):
    """Keeps MXNet off its oneDNN operators, which refuse some options."""
    return S.Cast(x, dtype="float64"), S.var("wide_weight", dtype="float64")


def bounded(S, x):
    return (S.tanh(x) * 0.9,)


def whole(S, x):
    return (S.floor(x),)


def pair(S, x):
    return S.abs(S.floor(x)) + 1, S.abs(S.floor(S.flip(x, axis=0))) + 1


def broadcast_pair(S, x):
    first, second = pair(S, x)
    return first, S.slice_axis(second, axis=2, begin=0, end=1)


def with_smaller(S, x):
    return x, S.slice(x, begin=(0, 0, 0, 0), end=(1, 3, 4, 6))


def with_weight(*shape):
    return lambda S, x: (x, S.var("other_weight", shape=shape))


for options in (
    {},
    {"stride": (2, 1), "pad": (1, 2), "no_bias": True},
    {"dilate": (2, 3), "num_group": 2},
    {"num_group": 4, "pad": (1, 1)},
):
    operator("Convolution", kernel=(3, 2), num_filter=8, **options)
    operator("Deconvolution", kernel=(3, 4), num_filter=8, **options)
operator("Convolution", LINE, kernel=(3,), num_filter=5, stride=(2,))
operator("Convolution", VOLUME, kernel=(2, 3, 3), num_filter=3, pad=(0, 1, 1))
operator("Convolution_v1", kernel=(3, 3), num_filter=2)
operator("Deconvolution", kernel=(3, 3), num_filter=2, stride=(2, 2), pad=(1, 1), adj=(1, 0), no_bias=False)
operator(
    "Deconvolution", prepare=in_float64, kernel=(3, 3), num_filter=2, stride=(2, 2), target_shape=(18, 21)
)
operator("Deconvolution", LINE, kernel=(4,), num_filter=2, stride=(2,))
operator("FullyConnected", num_hidden=7)
operator("FullyConnected", num_hidden=7, flatten=False, no_bias=True)
operator("FullyConnected", ROWS, num_hidden=1)
operator("Embedding", ROWS, lambda S, x: (S.abs(x) * 3,), input_dim=20, output_dim=5)
operator("dot", prepare=with_weight(11, 3, 2))
operator("dot", ROWS, with_weight(5, 3), transpose_a=True, transpose_b=True)
operator("batch_dot", LINE, lambda S, x: (x, x), transpose_b=True)
operator("batch_dot", LINE, lambda S, x: (x, x), transpose_a=True)
operator("linalg_gemm2", LINE, lambda S, x: (x, x), transpose_b=True, alpha=0.5)

for options in ({}, {"fix_gamma": False, "eps": 0.1}, {"fix_gamma": False, "axis": -1}):
    operator("BatchNorm", **options)
operator("BatchNorm", ROWS, fix_gamma=False)
operator("BatchNorm_v1", fix_gamma=False)
operator("_contrib_SyncBatchNorm", key="k", fix_gamma=False)
operator("_contrib_BatchNormWithReLU", fix_gamma=False)
operator("InstanceNorm")
operator("GroupNorm", num_groups=2)
operator("LayerNorm")
operator("LayerNorm", axis=1, eps=0.1)
operator("LRN", nsize=3, alpha=0.5)
for mode in ("instance", "channel", "spatial"):
    operator("L2Normalization", mode=mode)
for name in ("softmax", "log_softmax", "softmin"):
    operator(name)
    operator(name, axis=1, temperature=2.5)
for options in ({}, {"multi_output": True}, {"preserve_shape": True}):
    operator("SoftmaxOutput", LINE, **options)
operator("SoftmaxActivation")
operator("SoftmaxActivation", mode="channel")
for name in ("LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput", "SVMOutput"):
    operator(name, ROWS)

for kind in ("max", "avg", "sum"):
    operator("Pooling", pool_type=kind, kernel=(2, 3))
    operator("Pooling", pool_type=kind, kernel=(1, 1), global_pool=True)
    for convention in ("valid", "full"):
        common = {"pool_type": kind, "pooling_convention": convention}
        operator("Pooling", kernel=(2, 2), stride=(2, 2), **common)
        operator("Pooling", kernel=(4, 4), stride=(3, 2), pad=(1, 1), **common)
operator("Pooling", pool_type="avg", kernel=(3, 3), stride=(2, 2), pad=(1, 1), count_include_pad=False)
operator("Pooling", pool_type="lp", p_value=2, kernel=(3, 3))
operator("Pooling", LINE, kernel=(3,), stride=(2,))
operator("Pooling", VOLUME, pool_type="avg", kernel=(2, 2, 2), stride=(2, 2, 2))
operator("Pooling", kernel=(2, 2), stride=(2, 2), layout="NHWC")
operator("Pooling_v1", kernel=(3, 3), stride=(2, 2), pool_type="max")
for size in (1, (3, 11), (4, 5)):
    operator("_contrib_AdaptiveAvgPooling2D", output_size=size)
operator("UpSampling", scale=3, sample_type="nearest")
for mode in ("concat", "sum"):
    operator("UpSampling", prepare=pair, scale=2, sample_type="nearest", multi_input_mode=mode)
for scale in (2, 3):
    weight = with_weight(4, 1, scale + 2, scale + 2)
    operator("UpSampling", prepare=weight, scale=scale, sample_type="bilinear", num_filter=4)
operator("_contrib_BilinearResize2D", height=13, width=7)
operator("_contrib_BilinearResize2D", scale_height=2, scale_width=1.5, align_corners=False)
operator("_contrib_BilinearResize2D", prepare=with_smaller, mode="like")

for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
    operator("Activation", act_type=kind)
for kind in ("leaky", "prelu", "elu", "selu", "gelu"):
    operator("LeakyReLU", act_type=kind)
operator("LeakyReLU", ROWS, act_type="prelu")
operator("LeakyReLU", LINE, with_weight(1), act_type="prelu")
operator("LeakyReLU", slope=0.1)
for name in ("relu", "sigmoid", "hard_sigmoid", "softsign", "tanh", "exp", "square"):
    operator(name)
for name in ("negative", "abs", "sign", "floor", "ceil", "erf", "sin", "cos"):
    operator(name)
for name in ("identity", "BlockGrad", "Dropout", "MakeLoss", "make_loss", "_contrib_div_sqrt_dim", "Flatten"):
    operator(name)
for name in ("log", "log1p", "expm1", "log2", "log10", "sqrt", "rsqrt", "reciprocal"):
    operator(name, prepare=positive)
for name in ("tan", "arcsin", "arccos", "arctan"):
    operator(name, prepare=bounded)
operator("clip", a_min=-0.5, a_max=float("inf"))
for dtype in ("float16", "int32", "float64"):
    operator("Cast", dtype=dtype)
for dtype, scale in (("int8", 300), ("uint8", 300), ("int8", 1e5), ("int32", 3e9), ("int64", 3e9)):
    case(f"Cast({scale:g}*x,{dtype})", lambda S, x, dtype=dtype, scale=scale: S.Cast(x * scale, dtype=dtype))
for name in ("plus", "minus", "rminus", "mul", "div", "rdiv"):
    operator(f"_{name}_scalar", prepare=positive, scalar=1.25)
for name in ("power", "rpower", "mod", "rmod", "hypot", "maximum", "minimum"):
    operator(f"_{name}_scalar", prepare=positive, scalar=1.25)
operator("_maximum_scalar", scalar=0)
operator("_mod_scalar", scalar=-0.75)
COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "lesser", "lesser_equal")
for name in COMPARISONS:
    operator(f"_{name}_scalar", prepare=whole, scalar=0)
for name in ("add", "sub", "mul", "div"):
    operator(f"elemwise_{name}", prepare=pair)
    operator(f"broadcast_{name}", prepare=broadcast_pair)
for name in ("power", "mod", "hypot", "maximum", "minimum", *COMPARISONS):
    operator(f"_{name}", prepare=pair)
    operator(f"broadcast_{name}", prepare=broadcast_pair)
operator("broadcast_mul", LINE, with_weight(1, 4, 1))
operator("add_n", prepare=lambda S, x: (x, *pair(S, x)))
operator("where", prepare=lambda S, x: (x > 0, *pair(S, x)))

for shape in ((0, -1), (0, 0, -3), (-1, 0, 11), (-2,), (0, -4, 2, -1, -2), (-3, -2), (8, 99)):
    operator("Reshape", shape=shape)
operator("Reshape", shape=(-1, 0), reverse=True)
operator("reshape_like", ROWS, lambda S, x: (x, S.transpose(x)))
operator("reshape_like", LINE, lambda S, x: (x, S.Flatten(x)), lhs_begin=1, rhs_begin=-1)
operator("expand_dims", axis=-1)
operator("squeeze", VOLUME)
operator("squeeze", (1, 3, 1), axis=-1)
operator("transpose")
operator("transpose", axes=(0, 3, 1, 2))
operator("SwapAxis", dim1=1, dim2=3)
operator("depth_to_space", (1, 8, 3, 2), block_size=2)
operator("space_to_depth", (1, 3, 4, 6), block_size=2)
operator("Concat", prepare=pair)
operator("Concat", prepare=pair, dim=-1)
operator("stack", prepare=pair, axis=2)
operator("SliceChannel", num_outputs=2)
operator("SliceChannel", num_outputs=9, axis=2, squeeze_axis=True)
case("split_v2-indices", lambda S, x: S.split_v2(x, (2, 7), axis=3))
case("split_v2-sections", lambda S, x: S.split_v2(x, 3, axis=2))
operator("slice", begin=(None, 1, -2), end=(1, None, None), step=(None, 2, -3))
operator("slice_axis", axis=-1, begin=5, end=None)
operator("slice_axis", axis=2, begin=-6, end=-1)
operator("slice_like", prepare=with_smaller)
operator("slice_like", prepare=with_smaller, axes=(2, -1))
operator("Crop", h_w=(4, 5), offset=(1, 2))
operator("Crop", prepare=with_smaller, center_crop=True)
operator("reverse", axis=(1, 3))
operator("SequenceReverse", SEQUENCE)
for mode in ("constant", "edge", "reflect"):
    operator("Pad", mode=mode, pad_width=(0, 0, 0, 0, 1, 2, 3, 0), constant_value=1.5)
operator("tile", reps=(2, 3))
operator("tile", ROWS, reps=(2, 1, 2))
operator("repeat", repeats=2, axis=-2)
operator("repeat", ROWS, repeats=3)
operator("take", ROWS, lambda S, x: (x, x * 5), axis=1)
operator("broadcast_to", (2, 1, 3), shape=(0, 4, 3))
operator("broadcast_axis", (2, 1, 1), axis=(1, 2), size=(3, 4))
operator("broadcast_like", prepare=lambda S, x: broadcast_pair(S, x)[::-1])
case("filled", lambda S, x: x * S.full(ROWS, 2.5) + S.ones(ROWS) + S.zeros((0, 8)), ROWS)
case("filled-like", lambda S, x: x + S.zeros_like(x) - S.ones_like(x))
case("arange", lambda S, x: S.broadcast_add(x, S.arange(1, 3, step=0.5, repeat=2) + S.arange(8)), ROWS)
for name in ("sum", "mean", "max", "min", "norm", "argmax", "argmin"):
    operator(name, ROWS)
    operator(name, axis=1, keepdims=True)
operator("prod", axis=-1)
operator("mean", axis=(0, 1), exclude=True)
operator("norm", ord=1, axis=2)
for wanted in ("indices", "value", "both"):
    operator("topk", k=3, ret_typ=wanted)
operator("topk", axis=1, k=0, is_ascend=True)
operator("one_hot", ROWS, lambda S, x: (x * 2,), depth=3, off_value=0.5)
operator("round", prepare=lambda S, x: (S.floor(x * 4) / 2,))
operator("SequenceLast", SEQUENCE)
operator("SequenceMask", SEQUENCE)
operator(
    "SequenceMask", SEQUENCE, lambda S, x: (x, S.max(x, axis=(0, 2))), use_sequence_length=True, value=-2
)
operator("SequenceMask", SEQUENCE, lambda S, x: (x, S.max(x, axis=(1, 2))), use_sequence_length=True, axis=1)
operator("amp_multicast", prepare=pair, num_outputs=2)
case(
    "arange-like",
    lambda S, x: S.broadcast_add(x + S.contrib.arange_like(x), S.contrib.arange_like(x, axis=-1, start=2)),
)


def numpy_style(S, x):
    """What Gluon exports in MXNet's NumPy mode."""
    y = x.as_np_ndarray()
    z = (1 - y) * (y + 2) / (3 / (y * y + 1)) - (y - 1) * 0.5 + y / 4
    return S.np.concatenate(
        [S.numpy_extension.relu(z), S.numpy_extension.sigmoid(y)], axis=0
    ).T.as_nd_ndarray()


case("numpy-style", numpy_style)

for mode in ("rnn_relu", "rnn_tanh", "lstm", "gru"):
    operator("RNN", SEQUENCE, mode=mode, state_size=4, num_layers=1)
    operator("RNN", SEQUENCE, mode=mode, state_size=3, num_layers=2, bidirectional=True, state_outputs=True)


def detections(S, x):
    """Rows of class (-1 for none), score and overlapping corners."""
    ids, score, left, top, _, _ = S.split(x, num_outputs=6, axis=-1)
    return (S.concat(S.clip(S.floor(ids), -1, 1), score, left, top, left + 3, top + 2, dim=-1),)


for options in (
    {},
    {"id_index": 0, "topk": 20, "valid_thresh": -0.5, "overlap_thresh": 0.3},
    {"id_index": 0, "force_suppress": True, "background_id": 0},
    {"valid_thresh": 100},
):
    operator("_contrib_box_nms", (2, 60, 6), detections, **options)
for options in ({"std0": 0.1, "std1": 0.2, "std2": 0.3, "std3": 0.5}, {"format": "corner", "clip": 0.5}):
    operator("_contrib_box_decode", (2, 7, 4), lambda S, x: (x, S.slice_axis(x, 0, 0, 1) * 3), **options)


def gluon(name, make, shape=IMAGE):
    def build(S, x):
        import mxnet

        block = make(mxnet.gluon)
        block.initialize()
        block(mxnet.nd.zeros(shape))
        return block(x)

    case(f"gluon-{name}", build, shape)


gluon("lstm", lambda g: g.rnn.LSTM(4, num_layers=2, bidirectional=True, layout="NTC"), SEQUENCE)
gluon("gru", lambda g: g.rnn.GRU(4), SEQUENCE)
gluon("prelu", lambda g: g.nn.PReLU())
gluon("swish", lambda g: g.nn.Swish())
gluon("pixel-shuffle", lambda g: g.contrib.nn.PixelShuffle2D(2))
gluon("mobilenet", lambda g: g.model_zoo.vision.mobilenet_v2_0_25(classes=5), (1, 3, 32, 32))
gluon("squeezenet", lambda g: g.model_zoo.vision.squeezenet1_1(classes=5), (1, 3, 224, 224))


def unrolled(S, x):
    import mxnet

    return mxnet.rnn.LSTMCell(4).unroll(5, x, layout="TNC", merge_outputs=True)[0]


case("unrolled-lstm", unrolled, SEQUENCE)
