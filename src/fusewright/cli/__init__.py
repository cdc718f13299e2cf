"""The `fusewright` command."""

import sys

from fusewright.cli.commands import app
from fusewright.cli.display import printable
from fusewright.errors import FusewrightError


def main() -> None:
    try:
        app(prog_name="fusewright")
    except (FusewrightError, OSError) as error:
        lines = map(printable, f"error: {error}".splitlines())
        print(*lines, sep="\n", file=sys.stderr)
        sys.exit(1)
