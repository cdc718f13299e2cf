"""Warp roles: the branch into each, its registers, and the hardware's barriers."""

from __future__ import annotations

from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.roles import REGISTER_UNIT, WARPGROUP, forks
from fusewright.target.llvm.builder import LlvmValue
from fusewright.target.llvm.gpu import GpuLowering
from fusewright.target.nvidia import ptx


class RoleLowering:
    """Barrier 0 is the block's. Each role has the next, and the kernel's named ones follow."""

    def __init__(self, lowering: GpuLowering) -> None:
        self._lowering, self._builder = lowering, lowering.builder
        self.most = max((len(each.roles) for each in forks(lowering.kernel)), default=0)
        self.barrier = ptx.BLOCK_BARRIER  # of the threads whose code is being lowered

    def fork(self, fork: ir.Roles) -> None:
        """One chain of if and else, or ptxas would ignore setmaxnreg."""
        lowering, builder, lanes = self._lowering, self._builder, self._lowering.kernel.lanes
        self._check(fork)
        thread, after = lowering.thread, builder.label()
        for number, (role, warps) in enumerate(fork.members.items(), 1):
            own, others = builder.label(), builder.label()
            if is_last := role is fork.roles[-1]:
                builder.jump(own)
            else:
                builder.branch(thread >> lanes.bit_length() - 1 < warps.stop, own, others)
            builder.start_block(own)
            self._set_registers(role.registers)
            lowering.thread = _below(thread - warps.start * lanes, role.warps * lanes)
            self.barrier = ptx.NAMED_BARRIER.format(
                action="sync", number=number, threads=role.warps * lanes
            )
            lowering.lower(role.body)
            builder.jump(after)
            builder.start_block(after if is_last else others)
        lowering.thread, self.barrier = thread, ptx.BLOCK_BARRIER

    def named_barrier(self, barrier: ir.NamedBarrier) -> None:
        action, threads = "sync" if barrier.waits else "arrive", self._lowering.kernel.lanes
        text = ptx.NAMED_BARRIER.format(action=action, number="$0", threads=barrier.warps * threads)
        ptx.effect(self._builder, text, self._lowering.values[barrier.number] + (1 + self.most))

    def _set_registers(self, count: int) -> None:
        at_entry = self._lowering.kernel.most_registers
        if count:
            change = "inc" if count > at_entry else "dec"
            ptx.effect(self._builder, ptx.SET_REGISTERS.format(change=change, count=count))

    def _check(self, fork: ir.Roles) -> None:
        """A warpgroup that asks for registers which no other gives up waits for ever."""
        kernel, chip = self._lowering.kernel, self._lowering.chip
        where, at_entry = f"{fork.line}: in kernel {kernel.name}", kernel.most_registers
        if sum(role.warps for role in fork.roles) * kernel.lanes != kernel.threads:
            raise KernelError(f"{where}: the roles do not add up to {kernel.threads} threads")
        if not any(role.registers for role in fork.roles):
            return
        asked = sum(role.warps * (role.registers or at_entry) for role in fork.roles) * kernel.lanes
        is_whole = not any(r.warps % WARPGROUP or r.registers % REGISTER_UNIT for r in fork.roles)
        fits = asked <= at_entry * kernel.threads <= chip.registers
        if not (chip.moves_registers and is_whole and fits):
            raise KernelError(f"{where}: {chip.name} cannot give the roles these registers")


def _below(number: LlvmValue, limit: int) -> LlvmValue:
    """The same number, with its high bits known to be zero."""
    return number & (1 << (limit - 1).bit_length()) - 1
