"""What the lowerings for all GPUs have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping

from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.target.llvm.builder import LlvmValue, Raw
from fusewright.target.llvm.lowering import Lowering
from fusewright.target.llvm.offsets import advance
from fusewright.target.llvm.pieces import WIDEST_BYTES, accesses, words_of
from fusewright.target.llvm.vectors import join, permute

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"


class GpuLowering(Lowering):
    """Loads and stores are cut into the widest accesses that their alignment allows."""

    positions: Mapping[ir.Coordinate, str]  # the intrinsic that reads each
    thread: LlvmValue

    @abstractmethod
    def load_words(self, load: ir.Load, pointer: Raw, words: ir.Type) -> LlvmValue:
        """One aligned access of a load."""

    @abstractmethod
    def store_words(self, store: ir.Store, pointer: Raw, words: LlvmValue) -> None: ...

    def widest(self, access: ir.Load | ir.Store) -> int:
        return WIDEST_BYTES

    def load(self, load: ir.Load, type: ir.Type) -> LlvmValue:
        return join(
            [
                self.load_words(load, pointer, words_of(type.dtype, len(run))).view(type.dtype)
                for pointer, run in self._accesses(load, type)
            ]
        )

    def store(self, store: ir.Store, value: LlvmValue) -> None:
        for pointer, run in self._accesses(store, value.type):
            words = permute([value], run).view(words_of(value.dtype, len(run)).dtype)
            self.store_words(store, pointer, words)

    def _accesses(self, access: ir.Load | ir.Store, type: ir.Type) -> Iterator[tuple[Raw, range]]:
        """The address and the elements of each. With a vector of offsets, each has one element."""
        offsets = self.values[access.offset].elements()
        part, alignment = (ir.Type(type.dtype), 1) if offsets[1:] else (type, access.alignment)
        for first, offset in enumerate(offsets):
            address = self.offsets.address(self.bases[access.memory], access.memory, offset)
            for start, count in accesses(part, alignment, self.widest(access)):
                pointer = advance(address, self.builder.int32(start), type.dtype.bytes)
                yield pointer, range(first + start, first + start + count)

    def position(self, place: ir.Coordinate) -> LlvmValue:
        return self.thread if place is ir.Coordinate.THREAD else self.special_register(place)

    def special_register(self, place: ir.Coordinate) -> LlvmValue:
        count = self.kernel.threads if place is ir.Coordinate.THREAD else max(self.kernel.blocks, 1)
        call = f"call range(i32 0, {count}) i32 @{self.positions[place]}()"
        return self.builder.define(ir.Type(DType.I32), call)

    def make_warp_uniform(self, from_first_lane: Callable[[LlvmValue], LlvmValue]) -> None:
        """Lets the compiler tell that a warp's lanes agree on `thread // lanes`."""
        threads, lanes = self.kernel.threads, self.kernel.lanes
        shift = lanes.bit_length() - 1
        warp = (
            from_first_lane(self.thread >> shift) & (1 << ((threads - 1) // lanes).bit_length()) - 1
        )
        self.thread = warp << shift | self.thread & lanes - 1

    def bind_shared(self, symbol: str, declaration: str) -> None:
        for array, offset in self.kernel.shared_offsets.items():
            self.builder.add_global(f"{symbol} = {declaration}")
            self.bases[array] = advance(Raw(SHARED, symbol), self.builder.int32(offset))

    def prefetched(self, prefetch: ir.Prefetch) -> Raw:
        """Within the array, as no chip promises that a prefetch outside any is harmless."""
        source = prefetch.memory
        offset = self.values[prefetch.offset].convert(DType.U64).at_most(source.size - 1)
        return self.offsets.address(self.bases[source], source, offset)

    def require_whole_warps(self) -> None:
        if (threads := self.kernel.threads) % self.kernel.lanes:
            raise KernelError(f"this needs whole warps, but there are {threads} threads")
