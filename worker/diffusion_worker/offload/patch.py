"""Replaces a method of one object, reversibly."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper
from typing import Any

Method = Callable[..., Any]


def wrap(owner: object, name: str, wrapper: Callable[[Method], Method], undo: ExitStack) -> None:
    """The signature stays readable, and whatever wraps the method later (a cache) goes outside."""
    attributes, method = vars(owner), getattr(owner, name)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, method)
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = update_wrapper(wrapper(method), method)
