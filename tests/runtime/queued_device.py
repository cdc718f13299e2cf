"""What the stand-ins for drivers share: allocations, and work that runs when it is awaited."""


class QueuedDevice:
    def __init__(self):
        self.memory, self.pinned = {}, {}  # blocks, by address
        self.queue, self.done = [], 0

    @property
    def allocated(self):
        return sum(block.array.size for block in self.memory.values())

    def array_at(self, address, parameter):
        """With run-time extents, a parameter has what is left of its block."""
        size, blocks = parameter.size * parameter.dtype.bytes, {**self.memory, **self.pinned}
        if parameter.varies:
            start = max(each for each in blocks if each <= address)
            left = start + blocks[start].array.size - address
            size = min(size, left - left % parameter.dtype.bytes)
        return self.bytes_at(address, size).view(parameter.dtype.numpy)

    def bytes_at(self, address, size):
        for start, block in (*self.memory.items(), *self.pinned.items()):
            if start <= address and address + size <= start + block.array.size:
                return block.array[address - start : address - start + size]
        raise AssertionError(f"{size} bytes at {address:#x} are not allocated")

    def finish(self, count=None):
        while self.done < (len(self.queue) if count is None else count):
            self.done += 1
            self.queue[self.done - 1]()
