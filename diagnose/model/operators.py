"""Sets of ONNX operator names, grouped by what the operators do to floats.

An engine is a runtime that runs the model, such as onnxruntime.
"""

import re


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# An engine runs these without touching the data.
VIEWS = names("Identity Dropout Reshape Flatten Squeeze Unsqueeze Shape Size")
# These copy or select values, without arithmetic.
MOVES = VIEWS | names(
    "Cast CastLike Compress Concat ConcatFromSequence ConstantOfShape DepthToSpace Expand Gather"
    " GatherElements GatherND OneHot Pad ReverseSequence ScatterElements ScatterND SequenceAt"
    " SequenceConstruct SequenceEmpty SequenceInsert"
    " Slice SpaceToDepth Split SplitToSequence Tile Transpose Trilu Where"
)
COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
# These never multiply, divide or take a square root, so a subnormal operand doesn't slow them.
FREE = MOVES | COMPARISONS
FREE |= names(
    "Abs Add And ArgMax ArgMin Ceil Clip CumSum Floor GlobalMaxPool IsInf IsNaN Max MaxPool Min"
    " Neg NonZero Not Or Range ReduceL1 ReduceMax ReduceMin ReduceSum Relu Round Sign Sub Sum"
    " ThresholdedRelu TopK Xor"
)
PRODUCTS = names("Conv ConvTranspose Gemm MatMul")
RECURRENT = names("GRU LSTM RNN")
# An engine applies these to a convolution's output while it is still in registers.
ACTIVATIONS = names("Clip HardSigmoid LeakyRelu Relu Sigmoid Tanh")
RANDOM = names("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")

# Matches the names that ONNX, onnxruntime and torch give to operators that compute on 8-bit integers.
INTEGER_ARITHMETIC = re.compile(r"(Integer|Quant|QLinear|QGemm|QAttention)(?!.*fp16)", re.IGNORECASE)
# Matches the Fourier transforms and matrix decompositions of any engine, and ONNX-ML's estimators. layerlag
# has no formula for their arithmetic, and counts only one or two FLOPs for each element.
UNDERCOUNTED = re.compile(
    r"fft|dft|stft|cholesky|triangular_solve|linalg_(det|eig|inv|lstsq|lu|matrix_exp|qr|slogdet|solve|svd)"
    r"|^(Det|com\.microsoft\.Inverse)$|^ai\.onnx\.ml\.(Linear|SVM|TreeEnsemble)",
    re.IGNORECASE,
)
