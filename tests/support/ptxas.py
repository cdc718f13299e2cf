"""Checks PTX with NVIDIA's assembler, which needs no GPU."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Resources:
    registers: int  # for each thread
    spills: int  # bytes stored to local memory for want of registers
    stack: int  # bytes of local memory
    cubin: bytes = field(repr=False)


def _tool(name: str) -> str:
    """Skips the calling test if the tool is missing."""
    wheels = [folder for entry in sys.path for folder in Path(entry).glob("nvidia/cu*/bin")]
    folders = [*map(str, wheels), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"needs {name}")


def assemble(ptx: str, chip_name: str, *, optimise: bool = True) -> Resources:
    """Fails on an error or a warning. Without `optimise` it is quicker, but only a check."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        arch = f"{chip_name}a" if f".target {chip_name}a" in ptx else chip_name
        options = ["-v", "--warning-as-error", f"-arch={arch}", "-O3" if optimise else "-O0"]
        done = subprocess.run(
            [_tool("ptxas"), *options, source, "-o", cubin], capture_output=True, text=True
        )
        report = done.stdout + done.stderr
        assert done.returncode == 0, report
        assert not re.search(r"\(C75\d\d\)", report), report  # it has slowed down wgmma

        def figure(pattern: str) -> int:
            return max(map(int, re.findall(pattern, report)))

        return Resources(
            registers=figure(r"Used (\d+) registers"),
            spills=figure(r"(\d+) bytes spill stores"),
            stack=figure(r"(\d+) bytes stack frame"),
            cubin=cubin.read_bytes(),
        )


def disassemble(ptx: str, chip_name: str) -> list[str]:
    """The machine's instructions."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(assemble(ptx, chip_name).cubin)
        listing = subprocess.check_output([_tool("nvdisasm"), "-c", cubin], text=True)
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing)
