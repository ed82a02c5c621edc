"""Imports diffusers and transformers quickly, and without the optional packages that a model does not use."""

import gc
import importlib
import logging
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# A model's config is in the pipeline's folder, in its component's, or in a folder below that.
_CONFIGS = ("config.json", "*/config.json", "*/*/config.json")


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector from scanning the millions of permanent objects that imports create.

    Scanning them would take a quarter of the start-up time, and would later pause requests between steps.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def optional_packages(folders: Iterable[Path], quantization: str) -> frozenset[str]:
    """The optional packages that the models in these folders need."""
    configs = b"".join(_configs(folders)).lower()
    needed = {
        "bitsandbytes": re.search(rb'"bitsandbytes"|"load_in_[48]bit"', configs),
        "torchao": quantization == "fp8-dynamic" or b'"torchao"' in configs,
    }
    return frozenset(package for package, is_needed in needed.items() if is_needed)


def installed_packages() -> frozenset[str]:
    """The optional packages for a process that may get any model later."""
    return frozenset(filter(find_spec, ("bitsandbytes", "torchao")))


def prepare_libraries(packages: Collection[str]) -> None:
    """Set the libraries up for a model that needs these packages. Call it before anything imports diffusers.

    diffusers and transformers each import torchao and bitsandbytes if they are installed. That takes
    seconds, and logs warnings about kernels that do not load. They look for each only once, so the choice
    holds for the process.
    """
    warnings.filterwarnings("ignore", ".*weight_norm` is deprecated")  # diffusers' audio models use it.
    warnings.filterwarnings("ignore", ".*all_gather_tensor` is deprecated")  # Its sharders use this one.
    if "diffusers" in sys.modules:
        return
    if version("torch").endswith("+cpu"):  # It cannot use Triton, but would load its 70 MiB if it found it.
        _hide("triton")
    if "bitsandbytes" in packages:
        import_bitsandbytes()
    else:
        _hide("bitsandbytes")
    if "torchao" in packages:
        with _without_warnings():  # They are about compiled kernels and old formats, and we use neither.
            importlib.import_module("diffusers.quantizers")
    else:
        _hide("torchao")


def import_bitsandbytes() -> Any:
    """bitsandbytes, imported with no network call.

    On a CPU with AVX-512, importing it would download a kernel from the Hub through `kernels`, and run it.
    """
    if not sys.modules.get("bitsandbytes"):
        with _without_warnings(), _hidden("kernels"):
            importlib.import_module("bitsandbytes")
    return sys.modules["bitsandbytes"]


def _configs(folders: Iterable[Path]) -> Iterator[bytes]:
    """The contents of the models' configs. Pipeline inspection reports those that are unreadable."""
    for path in (path for folder in folders for pattern in _CONFIGS for path in folder.glob(pattern)):
        with suppress(OSError):
            if path.is_file():
                yield path.read_bytes()


def _hide(package: str) -> None:
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]  # Python then treats it as absent.


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    imported = sys.modules.pop(package, None)
    _hide(package)
    try:
        yield
    finally:
        del sys.modules[package]
        if imported:
            sys.modules[package] = imported


@contextmanager
def _without_warnings() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
