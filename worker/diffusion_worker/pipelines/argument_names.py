"""What the name of a pipeline's argument says about it, written into the capabilities.

diffusers declares little more than types, so what else an argument means has to be read from its name. The
request builder goes by these answers, and matches no names itself.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from diffusion_worker.requests.capabilities import FileInput, Parameter, Role, Rule, matching_rules

UPSAMPLING = "prompt_upsampling"  # The flag for a language model that rewrites the prompt.
BRIEFLY = "briefly"  # A trial's value for that flag, where it is on by default. No request can send it.
# These have a field of their own in the body, or the worker sets them. A LoRA's scale is all that
# attention_kwargs could carry, and the field `lora` has that.
_NOT_EXTRA = re.compile(
    "prompt|negative_prompt|width|height|num_frames|num_inference_steps|guidance_scale|batch_size|num_.*_per_prompt"
    "|output_type|return_dict|.*callback.*|.*attention_kwargs|.*_embeds|output_latent"
)
# These may not be text, because a pipeline might open the text as a path or a URL.
_PATH_LIKE = re.compile("image|video|audio|mask|path|url|file|font")
_RULES: Mapping[Rule, str] = {
    "positive": "length|tokens",
    "not_negative": "^(clip_skip|crop_start|strength)$|(sigmas|steps|size)$",
    "fraction": "^(eta|denoising_(start|end)|guidance_rescale|control_guidance_(start|end))$",
    "falling": "^(sigmas|timesteps)$",
    "template": "^template$",
    "timestep": "timesteps",
    "steps": "steps|max_iter",
    "frames": "frame|window_size|history|temporal_tile|ar_step|seconds",
    "repeats": "ensemble_size|^layers$|^jump_|_reps$|_tiles$|_per_image$|^num_chunks$",
    "pixels": "area|pixels",
    "side": "resolution$|width|height|image_size",
    "tokens": "length|tokens|crop_start",
    "images": "beams|sequences",
}
# An object with unknown keys may be passed on to any function, and transformers' generate() takes the name of
# code to run. So only these keys of such an object may hold text.
_KEY_RULES: Mapping[Rule, str] = {**_RULES, "text": r"\A(text|prompt|reduction)\Z"}
# The first of these names that a pipeline has gets the role.
_ROLES: Mapping[Role, tuple[str, ...]] = {
    "count": ("num_images_per_prompt", "batch_size"),
    "frame_rate": ("fps", "frame_rate", "target_fps"),
    "longest": ("max_seconds",),
}


def describe_parameters(parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """The parameters of one task, each with its role and with what extra_params may give it."""
    roles = {next((n for n in names if n in parameters), None): role for role, names in _ROLES.items()}
    # In other pipelines, strength weighs each condition or shortens another schedule.
    weighs = "strength" in parameters and "list[float]" in parameters["strength"].kinds
    if not weighs and "original_inference_steps" not in parameters:
        roles["strength"] = "share_of_steps"
    return {
        name: replace(each if _NOT_EXTRA.fullmatch(name) else _settable(name, each), role=roles.get(name))
        for name, each in parameters.items()
    }


def describe_inputs(inputs: Mapping[str, FileInput]) -> dict[str, FileInput]:
    """The file inputs of one task, each with how it relates to the output."""
    return {key: _with_relations(key, taken) for key, taken in inputs.items()}


def _settable(name: str, parameter: Parameter) -> Parameter:
    kinds = parameter.kinds
    if _PATH_LIKE.search(name):
        kinds -= {"str", "list[str]"}
    elif "str" in kinds:  # Where one text will do, a list of them is a batch, with one for each prompt.
        kinds -= {"list[str]"}
    return replace(
        parameter,
        extra_kinds=kinds,
        rules=matching_rules(name, _RULES),
        fields={key: _settable(str(key), inner) for key, inner in parameter.fields.items()},
        key_rules={} if parameter.fields else _KEY_RULES,
    )


def _with_relations(key: str, taken: FileInput) -> FileInput:
    shows_a_subject = re.search("reference|ip_adapter|face|memory", key)
    takes_several_images = taken.kind == "image" and taken.least < taken.most
    return replace(
        taken,
        takes_references=taken.kind == "reference"
        or (takes_several_images and not taken.argument.startswith("control")),
        shape_priority=None if shows_a_subject else 0 if key == "image" else 2 if "mask" in key else 1,
        covers_main_image=key.startswith(("control", "last")),
        keeps_shape=bool(re.search("face|driving", taken.argument)),
        is_resampled="driving" in taken.argument,
        takes_latent_frames=taken.argument == "reference_images",  # Wan VACE pads its mask with those.
    )
