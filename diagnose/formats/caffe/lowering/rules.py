"""Maps each Caffe layer type to its rule: the function that translates it into ONNX nodes."""

from collections.abc import Callable, Sequence

from layerlag.diagnose.formats.caffe.lowering import elementwise, layers, shapes
from layerlag.diagnose.formats.caffe.prototxt import CONVOLUTIONS, NetLayer
from layerlag.diagnose.formats.lowering.layer import LayerBuilder, Value

Rule = Callable[[LayerBuilder, NetLayer], Value | Sequence[Value]]

# Inference has no labels, so a loss layer becomes just the activation that it applies to its first input.
LOSSES: dict[str, Rule] = {
    "SoftmaxWithLoss": layers.softmax,
    "SigmoidCrossEntropyLoss": elementwise.unary("Sigmoid"),
}

RULES: dict[str, Rule] = {
    **LOSSES,
    **dict.fromkeys(CONVOLUTIONS, layers.convolution),
    "Deconvolution": layers.deconvolution,
    "InnerProduct": layers.inner_product,
    "Embed": layers.embed,
    "Pooling": layers.pooling,
    "Upsample": layers.upsample,
    "Interp": layers.interp,
    "BatchNorm": layers.batch_norm,
    "Scale": layers.scale,
    "Bias": layers.bias,
    "Normalize": layers.normalize,
    "LRN": layers.lrn,
    "MVN": layers.mvn,
    "Softmax": layers.softmax,
    "ReLU": elementwise.relu,
    "ReLU6": lambda layer, _: layer.emit("Clip", layer.x, 0.0, 6.0),
    "PReLU": elementwise.prelu,
    "ELU": elementwise.elu,
    "Swish": elementwise.swish,
    "Clip": elementwise.clip,
    "Sigmoid": elementwise.unary("Sigmoid"),
    "TanH": elementwise.unary("Tanh"),
    "AbsVal": elementwise.unary("Abs"),
    "BNLL": elementwise.unary("Softplus"),
    "Threshold": elementwise.threshold,
    "Dropout": elementwise.dropout,
    "Power": elementwise.power,
    "Exp": elementwise.exp,
    "Log": elementwise.log,
    "Eltwise": elementwise.eltwise,
    "Axpy": elementwise.axpy,
    "Reduction": elementwise.reduction,
    "Split": lambda layer, source: [layer.x] * len(source.tops),
    "Concat": shapes.concat,
    "Slice": shapes.slice_blob,
    "Flatten": shapes.flatten,
    "Reshape": shapes.reshape,
    "Permute": shapes.permute,
    "ShuffleChannel": shapes.shuffle_channel,
    "Crop": shapes.crop,
    "Tile": shapes.tile,
    "ArgMax": shapes.arg_max,
    "PriorBox": shapes.prior_box,
}

POST_PROCESSING = ("DetectionOutput", "YoloDetectionOutput", "Yolov3DetectionOutput", "Proposal", "Region")
