"""Finds which of a pipeline's components a layer's prefix names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from diffusion_api.validation import suggest
from diffusion_worker.lora.keys import BadLora, flat
from diffusion_worker.weights.component import PROMPT_UPSAMPLER, Component

# These patterns match flat names. A wrapper says nothing of the component.
_WRAPPERS = re.compile(r"(?:base_model_model_|model_(?=diffusion_model_)|module_|pipe_|lora_|lycoris_)*")
_DIT = re.compile(r"(?:diffusion_model|unet|(?:conditional_)?transformer(?:_\d)?|dit|net)_+")
_NUMBERED_ENCODER = re.compile(r"(?:te|text_encoder(?!s))(?:_?(\d))?_")
# ComfyUI names an encoder by its architecture, such as clip_l, t5xxl or qwen3_4b.
_NAMED_ENCODER = re.compile(r"text_encoders_(?:(\w+?)_)?transformer_")
_CLIP_LAYER = re.compile(r"text_model_|text_projection|encoder_layers_")
_OTHER_COMPONENT = re.compile(r"(?:controlnet|vae|image_encoder|image_proj|ip_adapter|bundle_emb)_")
_RENAMED_COMPONENTS = {
    "text_embedding_projection_": "connectors",  # LTX-2's.
    # Anima's original code has this inside its DiT.
    **{f"{dit}llm_adapter_": "text_conditioner" for dit in ("", "diffusion_model_", "unet_", "net_")},
}
# MiniMax-H3's second DiT has the layers of its first, and a worker may have loaded only one of the two.
_REFERENCE_DIT = "transformer_ref"


class Address(NamedTuple):
    """A layer's name without its prefix, and the components that may hold it, the likeliest first."""

    path: str
    components: Sequence[str]
    prefix: str = ""  # The component, as the file names it.
    in_dit: bool = False


class Components:
    """A pipeline's components, as the prefixes of LoRAs name them."""

    def __init__(self, components: Sequence[Component]) -> None:
        dits = [c.name for c in components if c.role == "dit"]
        self._dits = sorted(dits, key=lambda name: name not in ("transformer", "unet"))
        self._has_transformer_blocks = any(hasattr(c.meta_model, "transformer_blocks") for c in components)
        encoders = sorted((c for c in components if c.role == "text_encoder"), key=lambda c: c.name)
        self._clips = [c.name for c in encoders if "CLIP" in type(c.meta_model).__name__]
        self._not_clips = [c.name for c in encoders if c.name not in (*self._clips, PROMPT_UPSAMPLER)]
        own = {f"{c.name}_": c.name for c in components if c not in encoders and c.name not in self._dits[:1]}
        self._by_prefix = dict(sorted((_RENAMED_COMPONENTS | own).items(), reverse=True))

    def addresses(self, names: Sequence[str], aim: str | None) -> Iterator[Mapping[str, Address]]:
        """Ways to read these layers' names. `aim` is the DiT that the spec aims the file at.

        The first way knows only the usual prefixes. Each other way also drops one more word of a prefix that
        all the DiT's names share, as a trainer's own wrapper of the model leaves it.
        """
        if aim and aim not in self._dits:
            advice = suggest(aim, self._dits).removesuffix(".")
            raise BadLora(f"its component, {aim}, is no DiT of this pipeline. {advice}")
        found = {name: self._address(name) for name in names}
        if aim:
            dits = {*self._dits, "transformer", "transformer_2", _REFERENCE_DIT}
            named = {at.prefix for at in found.values() if at.in_dit} & dits
            if len(named) > 1:
                raise BadLora(f"it has keys for {' and '.join(sorted(named))}. Leave its component out")
            found = {name: at._replace(components=[aim]) if at.in_dit else at for name, at in found.items()}
        found = self._for_loaded_dits(found)
        yield found
        in_dit = {name: at for name, at in found.items() if at.in_dit}
        while len(words := {at.path.partition(".")[0] for at in in_dit.values()}) == 1 and _is_wrapper(
            *words
        ):
            in_dit = {name: at._replace(path=at.path.partition(".")[2]) for name, at in in_dit.items()}
            yield found | in_dit

    def _for_loaded_dits(self, found: dict[str, Address]) -> dict[str, Address]:
        """Keys for a DiT that is not loaded must not land on its twin."""
        aims = {component for at in found.values() for component in at.components}
        if aims == {_REFERENCE_DIT} and _REFERENCE_DIT not in self._dits:
            raise BadLora(
                f"it is for {_REFERENCE_DIT}, which is not loaded. Offer a workflow that uses it in "
                "model.workflows"
            )
        if self._dits != [_REFERENCE_DIT] or all(at.prefix != _REFERENCE_DIT for at in found.values()):
            return found
        return {
            name: at._replace(components=[]) if at.in_dit and at.prefix != _REFERENCE_DIT else at
            for name, at in found.items()
        }

    def _address(self, name: str) -> Address:
        wrappers = _WRAPPERS.match(flat(name))
        assert wrappers
        name = name[wrappers.end() :]
        spelt = flat(name)
        if name.startswith(f"{_REFERENCE_DIT}."):
            return Address(name.partition(".")[2], [_REFERENCE_DIT], _REFERENCE_DIT, True)
        for prefix, component in self._by_prefix.items():
            if spelt.startswith(prefix):
                return Address(name[len(prefix) :], [component], component, component in self._dits)
        if match := _NAMED_ENCODER.match(spelt):
            return Address(name[match.end() :], self._encoders_named(match[1] or ""))
        if match := _NUMBERED_ENCODER.match(spelt):
            named = "text_encoder" if match[1] in (None, "1") else f"text_encoder_{match[1]}"
            # Trainers agree on the numbers of CLIP's encoders. FLUX.1's T5 is te2 to some, and te3 to others.
            others = [] if _CLIP_LAYER.match(spelt, match.end()) else self._not_clips
            return Address(name[match.end() :], [named, *others], named)
        # With underscores, Wan's `transformer.blocks.0` is spelt like FLUX's `transformer_blocks.0`.
        is_stack = self._has_transformer_blocks and name.startswith("transformer_blocks_")
        if (match := _DIT.match(spelt)) and not is_stack and not name.startswith("transformer_blocks."):
            prefix = match[0].rstrip("_")
            return Address(name[match.end() :], [] if prefix[-1].isdigit() else self._dits[:1], prefix, True)
        if _OTHER_COMPONENT.match(spelt):
            return Address(name, [])
        if wrappers[0] == "lora_":  # In kohya's names, the next word is a prefix too.
            name = name.replace("_", ".", 1)
        return Address(name, self._dits[:1], in_dit=True)

    def _encoders_named(self, architecture: str) -> Sequence[str]:
        if architecture == "clip_g":
            return [name for name in self._clips if name == "text_encoder_2"]
        return self._clips[:1] if architecture.startswith("clip") else self._not_clips


def _is_wrapper(word: str) -> bool:
    """A number is that of a block, and a name never reaches another block by losing its own."""
    return bool(word) and not re.search(r"(^|_)\d+(_|$)", word)
