"""Repairs of faults in the blocks of modular pipelines. `pipeline_repairs.py` applies them to each call."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

import diffusers
import torch
from PIL import Image

from diffusion_worker.compat import diffusers_compat, mel_spectrogram
from diffusion_worker.hooks import Method, wrap
from diffusion_worker.request_error import refuse


def _wrap_blocks(pipeline: Any, class_name: str, name: str, repair: Method, undo: ExitStack) -> None:
    """Wrap a method of each block of that class. `repair` gets the method, and then its arguments."""
    if isinstance(pipeline, diffusers.ModularPipeline):
        blocks = diffusers_compat.walk_blocks(diffusers_compat.live_blocks(pipeline))
        for block in map(inspect.unwrap, blocks):
            if type(block).__name__ == class_name:
                wrap(block, name, lambda method: partial(repair, method), undo)


def _without_guidance(pipeline: Any, undo: ExitStack) -> None:
    """Some blocks encode the negative prompt only if the first guider is on, and then fail without it."""

    def encode_both(encode: Method, **arguments: Any) -> Any:
        return encode(**arguments | {"prepare_unconditional_embeds": True})

    def leave_empty(write: Method, state: Any, own: Any) -> None:
        for name in [name for name in vars(own) if name.startswith("prompt_embeds")]:
            vars(own).setdefault(f"negative_{name}", None)
        write(state, own)

    _wrap_blocks(pipeline, "HunyuanVideo15TextEncoderStep", "set_block_state", leave_empty, undo)
    for name in ("WanTextEncoderStep", "LTXTextEncoderStep"):
        _wrap_blocks(pipeline, name, "encode_prompt", encode_both, undo)


def _wan_key_frames(pipeline: Any, undo: ExitStack) -> None:
    """Wan's blocks take only the area from the size, and crop the last frame where they should scale it.

    The standard pipeline stretches both frames to the size.
    """

    def keep_size(read: Method, state: Any) -> Any:
        own = read(state)
        own.image = own.image.resize((own.width, own.height))  # The block's own way to scale it.
        return own

    def scale_last(write: Method, state: Any, own: Any) -> None:
        own.resized_last_image = own.last_image.resize(own.resized_image.size)
        write(state, own)

    _wrap_blocks(pipeline, "WanImageResizeStep", "get_block_state", keep_size, undo)
    _wrap_blocks(pipeline, "WanImageCropResizeStep", "set_block_state", scale_last, undo)


def _animation_inputs(pipeline: Any, undo: ExitStack) -> None:
    """Wan-Animate-2 misses the size that it is asked for, and fails on a video of under half a segment."""

    def keep_size(read: Method, state: Any) -> Any:
        # It takes only the area from the size, and the shape from the image.
        own = read(state)
        if own.image.width * own.height != own.image.height * own.width:
            own.image = own.image.resize((own.width, own.height), Image.Resampling.LANCZOS)
        own.height += 1e-6  # It rounds square roots down, which can fall just short of a side.
        return own

    def fill_segment(write: Method, state: Any, own: Any) -> None:
        # It pads the video with its mirror image, but only once.
        length, needed = own.real_frame_len, own.segment_frame_length
        if own.driving_video_pixels.shape[2] < needed:
            there_and_back = [*range(length), *reversed(range(length))]
            own.driving_video_pixels = own.driving_video_pixels[:, :, (there_and_back * needed)[:needed]]
        write(state, own)

    _wrap_blocks(pipeline, "WanAnimate2ProcessImagesInputStep", "get_block_state", keep_size, undo)
    _wrap_blocks(pipeline, "WanAnimate2ProcessVideosInputStep", "set_block_state", fill_segment, undo)


def _inpainting_to_arrays(pipeline: Any, undo: ExitStack) -> None:
    """Qwen-Image's inpainting blocks refuse arrays even with nothing to paste, and then return PIL images.

    Those would show NaN as black. The worker crops and pastes by itself, so the blocks never have to.
    """

    def preprocess(method: Method, *args: Any, **kwargs: Any) -> Any:
        image, mask, _ = method(*args, **kwargs)
        return image, mask, None

    if (processor := getattr(pipeline, "image_mask_processor", None)) is not None:
        wrap(processor, "preprocess", lambda method: partial(preprocess, method), undo)
        wrap(processor, "postprocess", lambda method: partial(method, output_type="np"), undo)


def _echo_memory_audio(pipeline: Any, undo: ExitStack) -> None:
    """Echo imports torchaudio for one spectrogram. This repair stays, since all lanes share the module."""
    if type(pipeline).__name__ == "EchoModularPipeline":
        from diffusers.modular_pipelines.echo import encoders

        names = vars(encoders)
        name = diffusers_compat.ECHO_AUDIO_FUNCTION
        names[name] = mel_spectrogram.without_torchaudio(names[name])


def _kandinsky_positions(pipeline: Any, undo: ExitStack) -> None:
    """Kandinsky S2V looks positions up in tables unchecked. On a GPU, an index past the end is fatal.

    It also fails on a side that is shorter than the coarsest patch of its memory.
    """
    if not type(pipeline).__name__.startswith("KandinskyS2V"):
        return
    text, video = pipeline.transformer.text_rope_embeddings, pipeline.transformer.visual_rope_embeddings
    config, scale = pipeline.transformer.config, pipeline.vae.spatial_compression_ratio

    def check_text(method: Method, positions: torch.Tensor) -> Any:
        if len(positions) > (most := len(text.args)):
            raise refuse(
                "prompt", f"or negative_prompt has more than this model's {most} tokens. Shorten it."
            )
        return method(positions)

    def check_video(method: Method, shape: Any, *args: Any) -> Any:
        if shape[0] > video.offsets_t:
            raise refuse("extra_params.num_latent_frames", f"must be at most {video.offsets_t}.")
        return method(shape, *args)

    def check_size(read: Method, state: Any) -> Any:
        own, least = read(state), config.patch_size[-1] * config.patch_proj4x_coef[-1]
        if min(own.reference_latents.shape[1:3]) < least:
            raise refuse("size", f"cannot be made: no side may be below {least * scale}.")
        return own

    _wrap_blocks(pipeline, "KandinskyS2VPrepareStep", "get_block_state", check_size, undo)
    wrap(text, "forward", lambda method: partial(check_text, method), undo)
    wrap(video, "forward", lambda method: partial(check_video, method), undo)


REPAIRS = (
    _without_guidance,
    _wan_key_frames,
    _animation_inputs,
    _inpainting_to_arrays,
    _echo_memory_audio,
    _kandinsky_positions,
)
