"""The kernel language without its launches: all that a schedule may use. See `fusewright.lang`."""

# ruff: noqa: I001
import types as _types
import typing as _typing

from fusewright.core.algebra import (
    blocked_product as blocked_product,
    coalesce as coalesce,
    complement as complement,
    composition as composition,
    cosize as cosize,
    flat_divide as flat_divide,
    left_inverse as left_inverse,
    logical_divide as logical_divide,
    logical_product as logical_product,
    raked_product as raked_product,
    recast_layout as recast_layout,
    right_inverse as right_inverse,
    size as size,
    tiled_divide as tiled_divide,
    zipped_divide as zipped_divide,
)
from fusewright.core.dtypes import DType as _DType
from fusewright.core.layout import (
    Layout as Layout,
    make_layout as make_layout,
    row_major as row_major,
    slice_and_offset as slice_and_offset,
)
from fusewright.core.scalar import Op as Op
from fusewright.core.swizzle import Swizzle as Swizzle
from fusewright.kernel.arguments import Placeholder as Placeholder
from fusewright.kernel.atom import Format as Format, ScaleSet as ScaleSet
from fusewright.kernel.ir import (
    ArrivalKind as ArrivalKind,
    Cache as Cache,
    CacheLevel as CacheLevel,
    Crossing as Crossing,
)
from fusewright.language.annotations import (
    Bool as Bool,
    Const as Const,
    DynamicTensor as DynamicTensor,
    Float32 as Float32,
    Float64 as Float64,
    Int32 as Int32,
    Int64 as Int64,
    UInt32 as UInt32,
    UInt64 as UInt64,
)
from fusewright.language.atomics import (
    atomic_add as atomic_add,
    atomic_and as atomic_and,
    atomic_compare_exchange as atomic_compare_exchange,
    atomic_exchange as atomic_exchange,
    atomic_max as atomic_max,
    atomic_min as atomic_min,
    atomic_or as atomic_or,
    atomic_xor as atomic_xor,
)
from fusewright.language.control import (
    Variable as Variable,
    all_of as all_of,
    loop as loop,
    otherwise as otherwise,
    repeat as repeat,
    when as when,
)
from fusewright.language.copies import (
    Signals as Signals,
    TileTransfer as TileTransfer,
    Transfer as Transfer,
    await_copies as await_copies,
    await_tensor_copies as await_tensor_copies,
    commit_copies as commit_copies,
    copy_async as copy_async,
    copy_tensor as copy_tensor,
)
from fusewright.language.definition import function as function
from fusewright.language.functions import (
    cdiv as cdiv,
    ceil as ceil,
    cos as cos,
    erf as erf,
    exp as exp,
    exp2 as exp2,
    fast_math as fast_math,
    floor as floor,
    log as log,
    rint as rint,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sin as sin,
    sqrt as sqrt,
    tanh as tanh,
)
from fusewright.language.hints import (
    Occupancy as Occupancy,
    hoist_from_loop as hoist_from_loop,
    occupancy as occupancy,
    prefetch as prefetch,
    scheduling_barrier as scheduling_barrier,
)
from fusewright.kernel.regrouping import fed_by_results as fed_by_results, in_vectors as in_vectors
from fusewright.language.indices import IndexEmitter as IndexEmitter
from fusewright.language.integers import even_and_odd as even_and_odd, integer_dot as integer_dot
from fusewright.language.matrices import dot2 as dot2, mma as mma, scaled_mma as scaled_mma
from fusewright.language.memory import (
    Array as Array,
    overlay_shared as overlay_shared,
    shared as shared,
)
from fusewright.language.printing import print as print
from fusewright.language.reductions import block_reduce as block_reduce
from fusewright.language.roles import NamedBarriers as NamedBarriers, role as role
from fusewright.language.syntax.loops import unrolled as unrolled
from fusewright.language.threads import (
    barrier as barrier,
    block as block,
    blocks as blocks,
    chip as chip,
    grid_dependency_wait as grid_dependency_wait,
    lane as lane,
    lane_read as lane_read,
    lane_reduce as lane_reduce,
    launch_dependents as launch_dependents,
    manual_barriers as manual_barriers,
    shuffle_down as shuffle_down,
    shuffle_up as shuffle_up,
    shuffle_xor as shuffle_xor,
    thread as thread,
    threads_per_block as threads_per_block,
    warp as warp,
)
from fusewright.language.tile.computed import Computed as Computed, TileSource as TileSource
from fusewright.language.tile.pipeline import Pipeline as Pipeline
from fusewright.language.tile.results import Epilogue as Epilogue
from fusewright.language.tile.rings import LazyTile as LazyTile
from fusewright.language.tile.rolling import RollingMma as RollingMma
from fusewright.language.tile.scheduler import TileScheduler as TileScheduler
from fusewright.language.tile.sources import Fetch as Fetch, TileFunction as TileFunction
from fusewright.language.tile.staging import StagedTile as StagedTile, Staging as Staging
from fusewright.language.tile.tensor import (
    Tensor as Tensor,
    local_tile as local_tile,
    make_identity_tensor as make_identity_tensor,
    register_tensor as register_tensor,
    shared_tensor as shared_tensor,
)
from fusewright.language.tile.tf32 import RoundedFetch as RoundedFetch, to_tf32 as to_tf32
from fusewright.language.tile.tiled_copy import (
    CopyAtom as CopyAtom,
    TiledCopy as TiledCopy,
    copy as copy,
)
from fusewright.language.tile.tiled_mma import TiledMma as TiledMma
from fusewright.language.values import (
    Value as Value,
    compute as compute,
    fma as fma,
    fold as fold,
    join as join,
    literal as literal,
    maximum as maximum,
    merge_bits as merge_bits,
    minimum as minimum,
    permute as permute,
    select as select,
    spread as spread,
)

# The element types, by the names that NumPy and PyTorch give them.
bool_ = _DType.BOOL
int8, int16, int32, int64 = _DType.I8, _DType.I16, _DType.I32, _DType.I64
uint8, uint16, uint32, uint64 = _DType.U8, _DType.U16, _DType.U32, _DType.U64
float8_e4m3fn, float8_e5m2 = _DType.F8E4M3, _DType.F8E5M2
float8_e4m3fnuz, float8_e5m2fnuz = _DType("float8_e4m3fnuz"), _DType("float8_e5m2fnuz")
float16, bfloat16, float32, float64 = _DType.F16, _DType.BF16, _DType.F32, _DType.F64

if not _typing.TYPE_CHECKING:  # a type checker takes the names above as they are
    __all__ = [n for n, x in vars().items() if n[0] != "_" and not isinstance(x, _types.ModuleType)]
