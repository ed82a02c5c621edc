"""The settings that peft trained a LoRA with, which give its alphas if it has no keys for them."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from diffusion_worker.lora.keys import BadLora
from diffusion_worker.sources.selection import PEFT_CONFIG, PEFT_WEIGHTS

# With these initialisations, peft subtracts the LoRA's first value from the model's own weights.
_REWRITING = ("pissa", "olora", "loftq", "corda", "lora_ga")


def config_beside(path: Path) -> Path | None:
    beside = path.with_name(PEFT_CONFIG)
    return beside if path.name == PEFT_WEIGHTS and beside.is_file() else None


class PeftConfig:
    """diffusers puts the settings in the file's header, and peft itself in a file beside it.

    In a header, the name of each setting starts with that of its component.
    """

    def __init__(self, path: Path, header: Mapping[str, str]) -> None:
        beside, self.header = config_beside(path), header
        self.text = header.get("lora_adapter_metadata") or (beside.read_bytes() if beside else "{}")
        try:
            self._settings: dict[str, Any] = dict(json.loads(self.text))
        except (ValueError, TypeError) as error:
            raise BadLora(f"peft's settings for it are damaged ({error}). Download it again") from error
        for name, value in self._settings.items():
            if name.endswith("init_lora_weights") and str(value).startswith(_REWRITING):
                raise BadLora(
                    f"it was trained from {value}, which rewrites the model's own weights. Convert it to an "
                    "ordinary LoRA with peft's path_initial_model_for_weight_conversion"
                )

    def default_to(self, alpha: float | None) -> None:
        """Give all layers this alpha, if the file has no settings of peft's."""
        if not self._settings:
            self._settings = {"lora_alpha": alpha}

    def gain(self, prefixes: Sequence[str], path: str, rank: int | None) -> float:
        """What the change of the layer at this path is multiplied by. `prefixes` may name its component."""

        def setting(name: str) -> Any:
            names = (*(f"{prefix}.{name}" for prefix in prefixes), name)
            return next((self._settings[each] for each in names if each in self._settings), None)

        def by_pattern(name: str, otherwise: Any) -> Any:
            patterns = (setting(name) or {}).items()
            return next((own for key, own in patterns if re.fullmatch(rf"(.*\.)?({key})", path)), otherwise)

        if setting("peft_type") == "LOKR":  # Unlike LyCORIS, peft applies alpha to whole factors too.
            rank = by_pattern("rank_pattern", setting("r"))
        alpha = by_pattern("alpha_pattern", setting("lora_alpha") or setting("alpha"))
        if alpha is None or not rank:
            return 1.0
        return float(alpha) / (math.sqrt(rank) if setting("use_rslora") else rank)
