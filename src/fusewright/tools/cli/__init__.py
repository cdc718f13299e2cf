"""The `fusewright` command. However it ends, it prints at most one message and no traceback."""

import os
import sys
from contextlib import suppress
from io import TextIOWrapper
from typing import NoReturn

from fusewright.core.system.collector import collecting_seldom
from fusewright.errors import FusewrightError
from fusewright.tools.cli.display import printable_lines

_INTERRUPTED = 130  # as a shell reports SIGINT


def main() -> None:
    try:
        _dispatch()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        _fail("")
    except MemoryError:
        _fail("this machine ran out of memory; try smaller inputs")
    except (FusewrightError, OSError) as error:
        _fail(str(error))
    except Exception as error:
        if _was_interrupted(error):
            sys.exit(_INTERRUPTED)
        if sys.flags.dev_mode:
            raise
        _fail(
            f"Fusewright has a bug ({type(error).__name__}: {error}); "
            "to see where, run the command as `python -X dev -m fusewright ...`"
        )


@collecting_seldom()
def _dispatch() -> None:
    # The import is slow, so it must be here to be interrupted cleanly.
    from fusewright.tools.cli.commands import application

    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        application(sys.argv[1:])(prog_name="fusewright")
    finally:
        _flush()


def _flush() -> None:
    """What cannot be written is dropped, or Python would complain of it again as it ends."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _was_interrupted(error: BaseException | None) -> bool:
    """An extension module that is being imported turns Ctrl-C into an error of its own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None


def _fail(message: str) -> NoReturn:
    if message:
        with suppress(OSError):
            print(printable_lines(f"error: {message}"), file=sys.stderr)
    sys.exit(1)
