"""Repairs of faults in diffusers' pipelines. Each lasts for one call, and does nothing where it has no cause.

To add one, write a function of the pipeline and of the stack that undoes it, and list it in `_REPAIRS`.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image

from diffusion_worker.compat import diffusers_compat, mel_spectrogram, neighborhood_attention
from diffusion_worker.hooks import Method, wrap
from diffusion_worker.request_error import refuse

# A caption is cleaned in one piece up to this many characters, which is about three times what PixArt reads.
_WHOLE_CAPTION = 4000
_CAPTION_PIECE = 250


@contextmanager
def repaired(pipeline: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for repair in _REPAIRS:
            repair(pipeline, undo)
        yield


def _clip_skip(pipeline: Any, undo: ExitStack) -> None:
    """With clip_skip, pipelines call `text_encoder.text_model`, which transformers merged into its owner."""
    for encoder in pipeline.components.values():
        if isinstance(encoder, transformers.CLIPTextModel) and not hasattr(encoder, "text_model"):
            vars(encoder)["text_model"] = encoder  # Assigning it would make the model its own submodule.
            undo.callback(vars(encoder).pop, "text_model", None)


def _chroma_inpainting(pipeline: Any, undo: ExitStack) -> None:
    """The pipeline reads FLUX's `guidance_embeds` from a config that has none, and never uses the result."""
    if type(pipeline).__name__ == "ChromaInpaintPipeline":
        dit, name = pipeline.transformer, diffusers_compat.CONFIG_ATTRIBUTE
        undo.callback(vars(dit).__setitem__, name, vars(dit)[name])
        dit.register_to_config(guidance_embeds=False)


def _normalised_latents(pipeline: Any, undo: ExitStack) -> None:
    """Some SDXL pipelines forget the VAE's `latents_mean` and `latents_std`, which Playground 2.5 has."""
    if not type(pipeline).__name__.startswith("StableDiffusionXL"):
        return
    config = pipeline.vae.config
    if config.get("latents_mean") is None or config.get("latents_std") is None:
        return

    def statistics(like: torch.Tensor) -> list[torch.Tensor]:
        return [like.new_tensor(each).view(1, -1, 1, 1) for each in (config.latents_mean, config.latents_std)]

    def encode(method: Method, *args: Any, **kwargs: Any) -> Any:
        scaled = method(*args, **kwargs)
        mean, std = statistics(scaled)
        return (scaled - mean * config.scaling_factor) / std

    def decode(method: Method, latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        mean, std = statistics(latents)
        return method(latents * std + mean, *args, **kwargs)

    name = diffusers_compat.ENCODE_IMAGE_METHOD
    if hasattr(pipeline, name) and not _reads_latents_mean(getattr(type(pipeline), name)):
        wrap(pipeline, name, lambda method: partial(encode, method), undo)
    if not _reads_latents_mean(type(pipeline).__call__):
        wrap(pipeline.vae, "decode", lambda method: partial(decode, method), undo)


def _reads_latents_mean(function: Method) -> bool:
    return "latents_mean" in inspect.unwrap(function).__code__.co_names


def _wan_without_guidance(pipeline: Any, undo: ExitStack) -> None:
    """Wan's modular pipelines fail without a negative prompt, and encode it only for the first guider."""

    def encode_both(encode: Method, **arguments: Any) -> Any:
        return encode(**arguments | {"prepare_unconditional_embeds": True})

    if (name := type(pipeline).__name__).startswith("Wan") and name.endswith("ModularPipeline"):
        for block in map(inspect.unwrap, diffusers_compat.live_blocks(pipeline).sub_blocks.values()):
            if type(block).__name__ == "WanTextEncoderStep":
                wrap(block, "encode_prompt", lambda encode: partial(encode_both, encode), undo)


def _caption_cleaning(pipeline: Any, undo: ExitStack) -> None:
    """The time that cleaning takes grows with the square of a text's length, so a long one goes in pieces."""

    def in_pieces(clean: Method, caption: str) -> str:
        pieces, size = [], _WHOLE_CAPTION
        while len(caption) > size:
            words = re.match(r"(?s).*\s", caption[:size])
            end = words.end() if words else size
            pieces.append(caption[:end])
            caption, size = caption[end:], _CAPTION_PIECE
        return " ".join(filter(None, map(clean, [*pieces, caption])))

    if hasattr(pipeline, name := diffusers_compat.CLEAN_CAPTION_METHOD):
        wrap(pipeline, name, lambda clean: partial(in_pieces, clean), undo)


def _singular_block_noise(pipeline: Any, undo: ExitStack) -> None:
    """Helios' stages factorise a matrix that its published gamma makes singular, so rounding may fail it."""
    scheduler = getattr(pipeline, "scheduler", None)
    if not type(pipeline).__name__.startswith("HeliosPyramid") or scheduler is None:
        return
    gamma, (_, rows, columns) = scheduler.config.gamma, pipeline.transformer.config.patch_size
    identity = torch.eye(rows * columns, device=pipeline.transformer.device)
    if torch.linalg.cholesky_ex(identity * (1 + gamma) - gamma).info:
        name = diffusers_compat.CONFIG_ATTRIBUTE
        undo.callback(vars(scheduler).__setitem__, name, vars(scheduler)[name])
        scheduler.register_to_config(gamma=gamma - 1e-6)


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


def _neighborhood_attention(pipeline: Any, undo: ExitStack) -> None:
    """The mask that LTX-2.5's diffusion decoder builds is larger than any GPU's memory."""
    decoder = getattr(pipeline, "diffusion_decoder", None)
    for module in decoder.modules() if decoder else ():
        if type(getattr(module, "processor", None)).__name__ == "LTX2VideoVaeNeighborhoodAttnProcessor":
            undo.callback(module.set_processor, module.processor)
            module.set_processor(neighborhood_attention.Processor())


def _kandinsky_positions(pipeline: Any, undo: ExitStack) -> None:
    """Kandinsky S2V looks positions up in tables unchecked. On a GPU, an index past the end is fatal."""
    if not type(pipeline).__name__.startswith("KandinskyS2V"):
        return
    text, video = pipeline.transformer.text_rope_embeddings, pipeline.transformer.visual_rope_embeddings

    def check_text(method: Method, positions: torch.Tensor) -> Any:
        if len(positions) > (most := len(text.args)):
            raise refuse(
                "prompt", f"or negative_prompt has more than this model's {most} tokens. Shorten it."
            )
        return method(positions)

    def check_video(method: Method, shape: Any, *args: Any) -> Any:
        if shape[0] > video.offsets_t:
            raise refuse("extra_params.num_latent_frames", f"must be at most {video.offsets_t}.")
        if max(shape[1:]) > (patches := len(video.args[1])):
            most = (
                patches * pipeline.transformer.config.patch_size[-1] * pipeline.vae.spatial_compression_ratio
            )
            raise refuse("size", f"cannot be made: no side may be above {most}.")
        return method(shape, *args)

    wrap(text, "forward", lambda method: partial(check_text, method), undo)
    wrap(video, "forward", lambda method: partial(check_video, method), undo)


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

    if not type(pipeline).__name__.startswith("WanAnimate2"):
        return
    blocks = [diffusers_compat.live_blocks(pipeline)]
    for block in blocks:
        blocks += block.sub_blocks.values()
        if type(block).__name__ == "WanAnimate2ProcessImagesInputStep":
            wrap(block, "get_block_state", lambda read: partial(keep_size, read), undo)
        elif type(block).__name__ == "WanAnimate2ProcessVideosInputStep":
            wrap(block, "set_block_state", lambda write: partial(fill_segment, write), undo)


_REPAIRS = (
    _animation_inputs,
    _kandinsky_positions,
    _neighborhood_attention,
    _echo_memory_audio,
    _inpainting_to_arrays,
    _singular_block_noise,
    _clip_skip,
    _chroma_inpainting,
    _normalised_latents,
    _wan_without_guidance,
    _caption_cleaning,
)
