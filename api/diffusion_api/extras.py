"""A program whose extra is not installed says how to install it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


@contextmanager
def needing_extra(extra: str, *imported_later: str) -> Iterator[None]:
    """Put a program's imports inside."""
    try:
        if absent := [module for module in imported_later if not find_spec(module)]:
            raise ModuleNotFoundError(name=absent[0])
        yield
    except ModuleNotFoundError as error:
        sys.exit(f"{error.name} is not installed. In the checkout, run: pip install '.[{extra}]'")
