"""The element types, by the names that NumPy and PyTorch give them."""

from fusewright.core.dtypes import DType

bool_ = DType.BOOL
int8, int16, int32, int64 = DType.I8, DType.I16, DType.I32, DType.I64
uint8, uint16, uint32, uint64 = DType.U8, DType.U16, DType.U32, DType.U64
float8_e4m3fn, float8_e5m2 = DType.F8E4M3, DType.F8E5M2
float8_e4m3fnuz, float8_e5m2fnuz = DType("float8_e4m3fnuz"), DType("float8_e5m2fnuz")
float16, bfloat16, float32, float64 = DType.F16, DType.BF16, DType.F32, DType.F64
