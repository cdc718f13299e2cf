"""The program that a code-generating process runs. It imports nothing of this package.

It answers pickled jobs from its standard input with pickled replies, until that input is closed.
Its argument is the folder that holds llvmlite.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import queue
import sys
import threading
from typing import Any


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm


@functools.cache
def _set_option(option: str) -> None:
    _llvm().set_option("fusewright", option)


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    # The large code model, because a JIT may put constants gigabytes away from their code.
    model = "default" if triple.startswith(("nvptx", "amdgcn")) else "jitdefault"
    target = _llvm().Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features, opt=2, codemodel=model)


def _parse(text: str, machine: Any) -> Any:
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    module = _llvm().parse_assembly(header + text, _llvm().create_context())
    module.verify()
    return module


def _optimise(module: Any, machine: Any) -> None:
    tuning = _llvm().create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_interleaving = tuning.loop_unrolling = False
    passes = _llvm().create_pass_builder(machine, tuning)
    with passes, passes.getModulePassManager() as pipeline:
        pipeline.run(module, passes)


def _assemble(assembly: str, machine: Any) -> bytes:
    escaped = assembly.replace("\\", "\\5C").replace('"', "\\22")
    with _parse(f'module asm "{escaped}"', machine) as module:
        return bytes(machine.emit_object(module))


def _generate(
    text: str, triple: str, cpu: str, features: str, options: tuple[str, ...], wants_object: bool
) -> tuple[str, bytes]:
    for option in options:
        _set_option(option)
    machine = _machine(triple, cpu, features)
    with _parse(text, machine) as module:
        _optimise(module, machine)
        if not wants_object:
            return machine.emit_assembly(module), b""
        if triple == _llvm().get_process_triple():  # the only target whose assembler is loaded
            assembly = machine.emit_assembly(module)
            return assembly, _assemble(assembly, machine)
        with module.clone() as twin:  # emitting code changes a module
            return machine.emit_assembly(module), machine.emit_object(twin)


def _receive(jobs: queue.SimpleQueue[tuple[Any, ...]]) -> None:
    """Runs beside LLVM, so that the process ends with its parent even in the middle of a job."""
    try:
        while True:
            jobs.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def main() -> None:
    sys.path.append(sys.argv[1])
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever LLVM prints must not be taken for a reply
    jobs: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(jobs,), daemon=True).start()
    with contextlib.suppress(Exception):  # the first job's reply says what is wrong
        _llvm()
    while True:
        reply: tuple[str, bytes] | str
        try:
            reply = _generate(*jobs.get())
        except Exception as error:
            reply = f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
