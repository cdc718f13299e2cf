"""The operators whose handlers are known to be right for run-time extents.

A handler cannot take such an extent for a number, but `==` on one is false wherever it is not
always true. So an operator is listed only once its use of `==` has been checked, and any other
gets its inputs' dimensions fixed.
"""

_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast CastLike Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg
    Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum
    Swish Tan Tanh ThresholdedRelu Where Xor BiasGelu FastGelu QuickGelu
"""
_VIEWS = """
    Concat ConstantOfShape Dropout Expand Flatten Gather GatherElements GatherND Identity OneHot Pad
    Range Reshape Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze
"""
_REDUCTIONS = """
    ArgMax ArgMin GlobalAveragePool GlobalMaxPool LogSoftmax ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Softmax TopK
"""
_SCANS = "CumProd CumSum LogCumSumExp Scatter ScatterElements ScatterND TensorScatter"
_LAYERS = """
    Attention AveragePool BatchNormalization Conv Einsum GatherBlockQuantized Gemm
    GroupQueryAttention LayerNormalization LpNormalization MatMul MatMulNBits MaxPool MoE QMoE
    MultiHeadAttention RMSNormalization RotaryEmbedding SimplifiedLayerNormalization
    SkipLayerNormalization SkipSimplifiedLayerNormalization If Loop Scan GRU LSTM RNN
"""
_SIGNALS = """
    BiasAdd BiasSplitGelu ConvTranspose EmbedLayerNormalization FusedConv FusedGemm FusedMatMul
    GroupNorm LpPool LRN NhwcConv Resize ReverseSequence SkipGroupNorm STFT Upsample
"""
_QUANTIZED = """
    Bernoulli BitCast ConvInteger DequantizeLinear DynamicQuantizeLinear DynamicQuantizeMatMul
    MatMulInteger MatMulIntegerToFloat QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearConv
    QLinearGlobalAveragePool QLinearLeakyRelu QLinearMatMul QLinearMul QLinearSigmoid QLinearSoftmax
    QLinearWhere QuantizeLinear RandomNormalLike RandomUniformLike
"""

DYNAMIC_OPERATORS = frozenset(
    " ".join((_ELEMENTWISE, _VIEWS, _REDUCTIONS, _SCANS, _LAYERS, _SIGNALS, _QUANTIZED)).split()
)
