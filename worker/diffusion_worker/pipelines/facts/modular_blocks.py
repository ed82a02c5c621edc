"""What the blocks of modular pipelines do not declare, and only their code shows."""

from collections.abc import Mapping
from typing import Any

# Blocks list these components like any other, and do without them. The key is the blocks' `model_name`.
OPTIONAL_COMPONENTS: Mapping[str, frozenset[str]] = {
    "stable-diffusion-3": frozenset({"text_encoder_3", "tokenizer_3"}),
    "stable-diffusion-xl": frozenset({"text_encoder", "tokenizer"}),  # A refiner has only the second pair.
    "ltx2": frozenset({"duration_head"}),
    "ltx2.5": frozenset({"duration_head"}),
}
# The arguments that stand in for an optional component that is absent. They are the standard pipeline's.
WITHOUT_COMPONENT: Mapping[str, Mapping[str, Any]] = {"duration_head": {"num_frames": 121}}
# Only that optional component reads these inputs.
INPUTS_OF_COMPONENT = {"duration_head": ("min_seconds", "max_seconds")}
# A block reads these inputs only beside that file, and no conditional block shows that.
READ_ONLY_BESIDE = dict.fromkeys(("memory_position_offset", "memory_position_slot_stride"), "memory_images")
# Blocks declare no default for these inputs, and choose these values. The limits must know of them.
UNDECLARED_DEFAULTS = {"cosmos3-omni": {"width": 1280, "height": 720, "num_frames": 189}}
# A block uses these components only if the flag is set, and no conditional block shows that.
FLAGGED_COMPONENTS: Mapping[str, frozenset[str]] = {"prompt_upsampling": frozenset({"prompt_enhancer_head"})}
# In these tasks, blocks fail on any size but the one that they work out from the image.
SIZED_BY_IMAGE = {("qwenimage-edit", "inpaint")}
# Each of these settings is a distilled pipeline's schedule, beside which it ignores or refuses those inputs.
FIXED_SCHEDULES = {
    "sample_sigmas": ("num_inference_steps",),
    "distilled_sigmas": ("num_inference_steps", "guidance_scale"),
}
# These blocks ignore their guider unless a call has a negative prompt. The standard pipeline then uses "".
GUIDE_ONLY_AGAINST_TEXT = ("stable-diffusion-3",)
# These fields of `ReferenceRules` are in no attribute of the blocks.
REFERENCE_RULES: Mapping[str, Mapping[str, Any]] = {
    name: {"most_aspect_ratio": 4, "takes_audio_alone": False} for name in ("minimax-h3", "pika-h3-flex")
}
# Blocks declare these inputs and never read them.
UNREAD_INPUTS: Mapping[str, tuple[str, ...]] = {"flux": ("prompt_2",), "flux-kontext": ("prompt_2",)}

# The types of inputs that some blocks declare with none, or as a bare list or tuple.
INPUT_TYPES: Mapping[str, Any] = {
    **dict.fromkeys(("prompt", "prompt_2", "prompt_3"), str),
    **dict.fromkeys(("negative_prompt", "negative_prompt_2", "negative_prompt_3"), str),
    **dict.fromkeys(("width", "height", "num_frames", "clip_skip", "control_mode"), int),
    **dict.fromkeys(("denoising_start", "denoising_end", "decode_noise_scale"), float),
    **dict.fromkeys(("original_size", "target_size", "crops_coords_top_left"), tuple[int, int]),
    **dict.fromkeys(("negative_original_size", "negative_target_size"), tuple[int, int]),
    **dict.fromkeys(("guidance_interval", "control_guidance_interval"), tuple[float, float]),
    "negative_crops_coords_top_left": tuple[int, int],
    "padding_mask_crop": int,
    "sigmas": list[float],
    "guidance_schedule": list[float],
    "scale_factor": tuple[float, float, float],
}
# Blocks take these from one another, or from a program that runs them one at a time. An uploaded video has
# the output's frame rate already.
INTERNAL_INPUTS = (
    "batch_size|dtype|chunk_id|previous_output|output_chunks|control_videos|preprocess_kwargs|.*_video_fps"
    "|(resized|processed)_.*|.*latents|.*_embeds.*|.*attention_kwargs|.*_sample_rates"
)
