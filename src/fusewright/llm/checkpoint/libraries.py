"""The libraries of the extra "generate", which are imported on first use."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from fusewright.core.system import forking
from fusewright.errors import FusewrightError, ModelError, UnsupportedError

_LOGGER = logging.getLogger("transformers")
_reading = forking.lock()  # the logger's level is the whole process's


def extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(
            f'generating text needs {name}, of the extra "generate": '
            f'run pip install ".[generate]" in a checkout ({error})'
        ) from None


@contextmanager
def transformers_reading(what: object) -> Iterator[ModuleType]:
    """Gives transformers, and blames its errors on `what`.

    Its warnings are held back, because they are about running a model with PyTorch.
    """
    with _reading:
        _LOGGER.addFilter(_is_error)  # importing it sets the level
        try:
            library = extra("transformers")
        finally:
            _LOGGER.removeFilter(_is_error)
        level = _LOGGER.level
        _LOGGER.setLevel(logging.ERROR)
        try:
            yield library
        except FusewrightError:
            raise
        except Exception as error:  # it raises every kind, and tokenizers nothing narrower
            reason = " ".join(str(error).split())
            raise ModelError(f"transformers cannot read {what}: {reason}") from None
        finally:
            _LOGGER.setLevel(level)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
