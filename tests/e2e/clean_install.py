"""Checks that pip alone gives a working Fusewright: python tests/e2e/clean_install.py [OPTIONS]

It installs the last commit twice, as a wheel and from git. Each gets a new environment outside the
checkout, an empty cache and no compiler on its PATH, and runs `fusewright demo`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMPILERS = ("cc", "gcc", "g++", "clang", "ld", "as", "nvcc", "ptxas", "hipcc")


def environment_in(folder):
    """Gives what runs a command there. Its PATH has only the environment itself, and git."""
    venv.create(folder, with_pip=True)
    (folder / "bin/git").symlink_to(shutil.which("git"))
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "VIRTUAL_ENV"))}
    variables = inherited | {"PATH": str(folder / "bin"), "FUSEWRIGHT_CACHE": str(folder / "cache")}
    assert not any(shutil.which(each, path=variables["PATH"]) for each in COMPILERS)

    def run(*command):
        print(f"{folder.name}$", *command, flush=True)
        subprocess.run(command, env=variables, cwd=folder, check=True)

    return run


def main():
    quiet = ("--quiet", "--disable-pip-version-check")
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), f"git+{ROOT.as_uri()}"
        in_wheel, in_git = (environment_in(folder / each) for each in ("wheel", "git"))
        in_wheel("pip", "wheel", *quiet, "--no-deps", "--wheel-dir", folder, source)
        for run, package in ((in_wheel, *folder.glob("*.whl")), (in_git, source)):
            run("pip", "install", *quiet, package)
            run("fusewright", "demo", *sys.argv[1:])


if __name__ == "__main__":
    main()
