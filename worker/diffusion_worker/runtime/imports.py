"""Importing torch and diffusers makes millions of objects that never die, and warns of unused kernels."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Keeps the collector from scanning them: now, a quarter of a start, and later, between steps.

    The warnings, such as torchao's "Failed to load", would read as faults in every healthy worker's log.
    """
    gc.disable()
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        gc.freeze()
        gc.enable()
