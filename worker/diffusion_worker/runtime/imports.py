"""Importing torch and diffusers makes millions of objects that never die."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Keeps the collector from scanning them: now, a quarter of a start, and later, between steps."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
