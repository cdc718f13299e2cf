"""Hears what a program says when a run compiles."""

import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler


@contextmanager
def compiles():
    """A list that gains a record for each."""
    logger, handler = logging.getLogger("fusewright"), BufferingHandler(1 << 20)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
