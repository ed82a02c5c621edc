"""The types of inputs that a block declares only as a list or a tensor, read from their descriptions."""

import dataclasses
import re
import sys
from typing import Any

from diffusion_worker.pipelines import annotations

_SOUND_NAME = re.compile("(^|_)(audio|speech|sound|waveform)s?$")


def described_type(declared: Any, block: Any) -> Any:
    """A more exact annotation for one of a block's inputs, or None if its description gives none."""
    text = declared.description or ""
    if _SOUND_NAME.search(declared.name) and "waveform" in text:
        rate = re.search(r"(\d+) Hz", text)
        return annotations.Waveform(
            rate=int(rate[1]) if rate else None,
            is_mono="mono" in text and "stereo" not in text,
            several=declared.type_hint is list,
        )
    if declared.type_hint is list and (named := re.match(r"`(\w+)`", text)):
        # The block's own module need not import the class, but another of its package does.
        package = type(block).__module__.rpartition(".")[0]
        modules = (module for name, module in list(sys.modules.items()) if name.startswith(f"{package}."))
        return next(filter(dataclasses.is_dataclass, (vars(each).get(named[1]) for each in modules)), None)
    return None
