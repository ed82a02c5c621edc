"""The table of known models: the settings that their publishers give, which no config holds.

`recognition.py` finds a model's row, and `requests/defaults.py` decides which of its values a request
gets. `make generate` copies the table into the manual.

To add a row, check its values against the publisher's own code or model card, and name that as its source.
The first row that matches is taken, so a distilled form comes before its base. A row gives no more steps than
the pipeline's own default, since those cost much time for little gain.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from diffusion_worker.requests.capabilities import ModelSettings


class Name(NamedTuple):
    """A pattern for whole words of a name, in the form that `few_steps.words` gives it."""

    pattern: str
    example: str  # For the manual.


@dataclass(frozen=True)
class KnownModel:
    """One row. A model must match `pipelines` and `dit`, and then any of `index`, `scheduler` and `named`."""

    name: str
    settings: ModelSettings
    source: str  # A repository and a file. The repository is on GitHub, unless it starts with hf://.
    pipelines: str  # A pattern for the start of the pipeline's class name, without the word Modular.
    # Values in the DiT's config, where a set allows any of its members. Every row with more than a frame rate
    # has the real widths and depths here, which keep it from a small model of the same class.
    dit: Mapping[str, Any] = field(default_factory=dict)
    index: Mapping[str, Any] = field(default_factory=dict)  # Values in model_index.json.
    # Values in the scheduler's config. They say nothing of a DiT that comes from elsewhere.
    scheduler: Mapping[str, Any] = field(default_factory=dict)
    named: Name | None = None
    unless_named: str | None = None  # A pattern for words that rule the row out.
    distilled: bool = False
    needs: Mapping[str, Any] = field(default_factory=dict)  # Scheduler settings that its few steps rely on.


def _heads(count: int | set[int], width: int = 128) -> dict[str, Any]:
    return {"num_attention_heads": count, "attention_head_dim": width}


def _exactly(pattern: str) -> str:
    """The whole name, but for a version or a format. Merges that borrow such a name need other settings."""
    return rf"^{pattern}( (\d+|v|fp|bf|q \d.*|unet|diffusers))*$"


_FLUX = _heads(24) | {"num_layers": 19, "num_single_layers": 38, "in_channels": 64}
_KLEIN = _heads({24, 32}) | {"num_layers": {5, 8}, "num_single_layers": {20, 24}}
_FLUX3 = _heads(24) | {"num_layers": 5, "num_single_layers": 28}
_Z_IMAGE = {"dim": 3840, "n_layers": 30}
_QWEN = _heads(24) | {"num_layers": 60, "guidance_embeds": False}
_QWEN21 = _heads(32) | {"num_layers": 32}
_KREA = _heads(48) | {"num_layers": 28}
_ERNIE = {"hidden_size": 4096, "num_layers": 36}
_HIDREAM = _heads(20) | {"num_layers": 16, "num_single_layers": 32}
_SD35_LARGE = _heads(38, 64) | {"num_layers": 38}
_SDXL = {"block_out_channels": [320, 640, 1280], "cross_attention_dim": 2048}
_WAN_14B = _heads(40) | {"num_layers": 40}
_WAN = "Wan(ImageToVideo)?Pipeline"
_WAN_ANIMATE_2 = {"dim": 5120, "num_layers": 40}
_COSMOS_3 = {"head_dim": 128, "num_key_value_heads": 8, "latent_channel": 48}
_KANDINSKY_S2V = {"in_text_dim": 3584, "in_audio_dim": 3584}
_TRAILING = {"timestep_spacing": "trailing"}
_EXAMPLE = "huggingface/diffusers src/diffusers/pipelines/"
_MANUAL = "huggingface/diffusers docs/source/en/api/pipelines/"
_BLOCKS = "huggingface/diffusers src/diffusers/modular_pipelines/"

_IMAGE_MODELS = (
    KnownModel(
        "FLUX.1 schnell",
        ModelSettings(steps=4),
        "black-forest-labs/flux src/flux/cli.py",
        "Flux",
        _FLUX | {"guidance_embeds": False},
        # These are trained for many steps, on schnell's config.
        unless_named="flux( 1)? dev|open ?flux|libre ?flux",
        distilled=True,
    ),
    KnownModel(
        "FLUX.1 Kontext",
        ModelSettings(guidance=2.5),
        "black-forest-labs/flux src/flux/cli_kontext.py",
        "FluxKontext",
        _FLUX | {"guidance_embeds": True},
    ),
    KnownModel(
        "FLUX.1 dev",
        ModelSettings(guidance=3.5),
        "black-forest-labs/flux src/flux/cli.py",
        "Flux(Img2Img|Inpaint)?Pipeline",
        _FLUX | {"guidance_embeds": True},
    ),
    KnownModel(
        "FLUX.2 klein",
        ModelSettings(steps=4, guidance=1.0),
        "black-forest-labs/flux2 src/flux2/util.py",
        "Flux2Klein",
        _KLEIN,
        index={"is_distilled": True},
        named=Name(_exactly("flux 2 klein [49] b"), "flux-2-klein-4b"),
        unless_named="klein( .+)? base",
        distilled=True,
    ),
    KnownModel(
        "FLUX.2 klein base",
        ModelSettings(steps=50, guidance=4.0),
        "black-forest-labs/flux2 src/flux2/util.py",
        "Flux2Klein(Inpaint)?Pipeline",
        _KLEIN,
    ),
    KnownModel(
        "FLUX.2 dev",
        ModelSettings(steps=50, guidance=4.0),
        "black-forest-labs/flux2 src/flux2/util.py",
        "Flux2Pipeline",
        _heads(48) | {"num_layers": 8, "num_single_layers": 48},
    ),
    KnownModel(
        "FLUX.3 klein",
        ModelSettings(steps=16),
        f"{_MANUAL}flux3.md",
        "Flux3Distilled",
        _FLUX3,
        distilled=True,
    ),
    KnownModel(
        "FLUX.3 klein base",
        ModelSettings(steps=50, guidance=3.5),
        f"{_MANUAL}flux3.md",
        "Flux3Pipeline",
        _FLUX3,
    ),
    KnownModel(
        "Z-Image-Turbo",
        ModelSettings(steps=8, guidance=0.0),
        "Tongyi-MAI/Z-Image inference.py",
        "ZImage(?!Omni)",
        _Z_IMAGE,
        scheduler={"shift": 3.0},  # The undistilled Z-Image has 6.
        named=Name("z ?image turbo", "z_image_turbo"),
        unless_named="z ?image base",
        distilled=True,
    ),
    # The modular pipeline's own defaults are Turbo's.
    KnownModel(
        "Z-Image",
        ModelSettings(steps=50, guidance=5.0),
        f"{_EXAMPLE}z_image/pipeline_z_image.py",
        "ZImagePipeline",
        _Z_IMAGE,
    ),
    *(
        KnownModel(
            f"Qwen-Image-Lightning, {steps} steps",
            ModelSettings(steps=steps, guidance=1.0, negative_prompt=" "),
            "ModelTC/Qwen-Image-Lightning generate_with_diffusers.py",
            "QwenImage(?!Layered|21)",
            _QWEN,
            named=Name(f"lightning( .+)? {steps} steps?", f"lightning-{steps}steps"),
            distilled=True,
            needs={"base_shift": math.log(3), "max_shift": math.log(3), "shift_terminal": None},
        )
        for steps in (4, 8)
    ),
    KnownModel(
        "Qwen-Image-Edit 2509 and 2511",
        ModelSettings(steps=40, guidance=4.0, negative_prompt=" "),
        "QwenLM/Qwen-Image README.md",
        "QwenImageEditPlus",
        _QWEN,
    ),
    KnownModel(
        "Qwen-Image-Edit",
        ModelSettings(steps=50, guidance=4.0, negative_prompt=" "),
        "QwenLM/Qwen-Image README.md",
        "QwenImageEdit",
        _QWEN,
    ),
    KnownModel(
        "Qwen-Image",
        ModelSettings(steps=50, guidance=4.0, negative_prompt=" ", size="1328x1328"),
        "QwenLM/Qwen-Image README.md",
        "QwenImage(?!Layered|21)",
        _QWEN,
    ),
    KnownModel(
        "Qwen-Image 2.1 Turbo",
        ModelSettings(steps=8),
        f"{_BLOCKS}qwenimage21/before_denoise.py",
        "QwenImage21Turbo",
        _QWEN21,
        distilled=True,
    ),
    KnownModel(
        "Qwen-Image 2.1",
        ModelSettings(steps=40, guidance=1.0),
        f"{_MANUAL}qwenimage21.md",
        "QwenImage21",
        _QWEN21,
    ),
    KnownModel(
        "Krea 2 Turbo",
        ModelSettings(steps=8, guidance=0.0),
        "krea-ai/krea-2 README.md",
        "Krea2",
        _KREA,
        index={"is_distilled": True},
        named=Name("krea 2 turbo", "krea2_turbo"),
        unless_named="krea 2 raw",
        distilled=True,
    ),
    KnownModel("Krea 2", ModelSettings(steps=28, guidance=4.5), f"{_MANUAL}krea2.md", "Krea2", _KREA),
    KnownModel(
        "ERNIE-Image-Turbo",
        ModelSettings(steps=8, guidance=1.0),
        "baidu/ERNIE-Image README.md",
        "ErnieImage",
        _ERNIE,
        named=Name("ernie image turbo", "ERNIE-Image-Turbo"),
        distilled=True,
    ),
    KnownModel(
        "ERNIE-Image", ModelSettings(steps=50, guidance=4.0), f"{_MANUAL}ernie_image.md", "ErnieImage", _ERNIE
    ),
    KnownModel(
        "Ideogram 4",
        ModelSettings(steps=48),
        f"{_MANUAL}ideogram4.md",
        "Ideogram4",
        _heads(18, 256) | {"num_layers": 34},
    ),
    KnownModel(
        "Anima",
        ModelSettings(steps=50, guidance=4.0),
        f"{_BLOCKS}anima/modular_blocks_anima.py",
        "AnimaPipeline",
        _heads(16) | {"num_layers": 28},
    ),
    KnownModel(
        "MiniMax-H3-Image",
        ModelSettings(steps=6, size="2048x2048"),
        f"{_MANUAL}minimax_h3_image.md",
        "MiniMaxH3Image",
        _heads(56) | {"num_layers": 50},
        distilled=True,
    ),
    KnownModel(
        "P-H3-Image",
        ModelSettings(steps=8, size="2912x2912"),
        f"{_MANUAL}p_h3_image.md",
        "PH3Image",
        _heads(56) | {"num_layers": 50},
        distilled=True,
    ),
    *(
        KnownModel(
            f"HiDream-I1 {form}",
            ModelSettings(steps=steps, guidance=0.0),
            "HiDream-ai/HiDream-I1 inference.py",
            "HiDreamImage",
            _HIDREAM,
            named=Name(f"hi ?dream i 1 {form.lower()}", f"HiDream-I1-{form}"),
            distilled=True,
        )
        for form, steps in (("Dev", 28), ("Fast", 16))
    ),
    KnownModel(
        "Stable Diffusion 3.5 Large Turbo",
        ModelSettings(steps=4, guidance=1.0),
        "Stability-AI/sd3.5 sd3_infer.py",
        "StableDiffusion3",
        _SD35_LARGE,
        named=Name("large turbo", "sd3.5_large_turbo"),
        distilled=True,
    ),
    KnownModel(
        "Stable Diffusion 3.5 Large",
        ModelSettings(guidance=4.5),
        "Stability-AI/sd3.5 sd3_infer.py",
        "StableDiffusion3",
        _SD35_LARGE,
    ),
    KnownModel(
        "Stable Diffusion 3.5 Medium",
        ModelSettings(guidance=5.0),
        "Stability-AI/sd3.5 sd3_infer.py",
        "StableDiffusion3",
        _heads(24, 64) | {"num_layers": 24, "pos_embed_max_size": 384},
    ),
    KnownModel(
        "Stable Diffusion 3 Medium",
        ModelSettings(guidance=7.0),
        f"{_EXAMPLE}stable_diffusion_3/pipeline_stable_diffusion_3.py",
        "StableDiffusion3Pipeline",
        _heads(24, 64) | {"num_layers": 24},
    ),
    *(
        KnownModel(
            f"SDXL-Lightning, {steps} steps",
            ModelSettings(steps=steps, guidance=0.0),
            "hf://ByteDance/SDXL-Lightning README.md",
            "StableDiffusionXL",
            _SDXL,
            named=Name(f"lightning( .+)? {steps} steps?", f"sdxl_lightning_{steps}step"),
            distilled=True,
            needs=_TRAILING,
        )
        for steps in (2, 4, 8)
    ),
    KnownModel(
        "SDXL-Turbo",
        ModelSettings(steps=1, guidance=0.0, size="512x512"),
        "Stability-AI/generative-models scripts/demo/turbo.py",
        "StableDiffusionXL",
        _SDXL,
        named=Name(_exactly("sd ?xl turbo"), "sdxl-turbo"),
        distilled=True,
        needs=_TRAILING,
    ),
    KnownModel(
        "SD-Turbo",
        ModelSettings(steps=1, guidance=0.0, size="512x512"),
        "hf://stabilityai/sd-turbo README.md",
        "StableDiffusion",
        {"block_out_channels": [320, 640, 1280, 1280], "cross_attention_dim": 1024},
        named=Name(_exactly("sd turbo"), "sd-turbo"),
        distilled=True,
        needs=_TRAILING,
    ),
)

_VIDEO_MODELS = (
    KnownModel(
        "Wan 2.2 5B",
        ModelSettings(steps=50, guidance=5.0, size="1280x704", frames=121, fps=24),
        "Wan-Video/Wan2.2 wan/configs/wan_ti2v_5B.py",
        _WAN,
        _heads(24) | {"num_layers": 30, "in_channels": 48},
    ),
    KnownModel(
        "Wan 2.2 A14B text-to-video",
        ModelSettings(steps=40, guidance=4.0, guidance_2=3.0, fps=16),
        "Wan-Video/Wan2.2 wan/configs/wan_t2v_A14B.py",
        _WAN,
        _WAN_14B | {"in_channels": 16},
        index={"boundary_ratio": 0.875},
    ),
    KnownModel(
        "Wan 2.2 A14B image-to-video",
        ModelSettings(steps=40, guidance=3.5, fps=16),
        "Wan-Video/Wan2.2 wan/configs/wan_i2v_A14B.py",
        _WAN,
        _WAN_14B | {"in_channels": 36, "image_dim": None},
    ),
    KnownModel(
        "Wan 2.1 image-to-video",
        ModelSettings(steps=40, guidance=5.0, fps=16),
        "Wan-Video/Wan2.1 generate.py",
        _WAN,
        _WAN_14B | {"in_channels": 36, "image_dim": 1280, "pos_embed_seq_len": None},
    ),
    KnownModel(
        "Wan-Animate-2, distilled",
        ModelSettings(steps=10, guidance=1.0, fps=24),
        f"{_MANUAL}wan_animate_2.md",
        "WanAnimate2Distilled",
        _WAN_ANIMATE_2,
        distilled=True,
    ),
    KnownModel(
        "Wan-Animate-2 14B",
        ModelSettings(steps=40, guidance=3.0, fps=24),
        f"{_MANUAL}wan_animate_2.md",
        "WanAnimate2",
        _WAN_ANIMATE_2,
    ),
    KnownModel(
        "PAN2",
        ModelSettings(steps=50, size="1248x704", frames=313, fps=24),
        f"{_BLOCKS}pan2/modular_blocks_pan2.py",
        "PAN2",
        _heads(32) | {"num_layers": 44},
    ),
    # The pipeline's own defaults are those of a model that is not distilled.
    KnownModel(
        "Helios-Distilled",
        ModelSettings(
            guidance=1.0,
            fps=24,
            arguments={"pyramid_num_inference_steps_list": [2, 2, 2], "is_amplify_first_chunk": True},
        ),
        f"{_MANUAL}helios.md",
        "HeliosPyramid",
        _WAN_14B,
        index={"is_distilled": True},
        distilled=True,
    ),
    KnownModel(
        "Cosmos 3",
        ModelSettings(steps=35, guidance=6.0, size="1280x720", frames=189, fps=24),
        f"{_EXAMPLE}cosmos/pipeline_cosmos3_omni.py",
        "Cosmos3Omni",
        _COSMOS_3,
    ),
    KnownModel(
        "Cosmos 3, distilled",
        ModelSettings(size="1280x720", frames=189, fps=24),
        f"{_BLOCKS}cosmos/encoders.py",
        "Cosmos3Distilled",
        _COSMOS_3,
        distilled=True,
    ),
    KnownModel(
        "MiniMax-H3",
        ModelSettings(steps=50, size="1344x768", frames=124, fps=24),
        f"{_MANUAL}minimax_h3.md",
        "MiniMaxH3Pipeline",
        _heads(56) | {"num_layers": 50},
    ),
    KnownModel(
        "Pika H3 Flex",
        ModelSettings(size="1344x768", frames=124, fps=24),
        f"{_MANUAL}pika_h3_flex.md",
        "PikaH3Flex",
        _heads(56) | {"num_layers": 50},
        distilled=True,
    ),
    KnownModel(
        "Kandinsky S2V, distilled",
        ModelSettings(steps=16, fps=25),
        f"{_MANUAL}kandinsky_s2v.md",
        "KandinskyS2VDistilled",
        _KANDINSKY_S2V,
        distilled=True,
    ),
    KnownModel(
        "Kandinsky S2V",
        ModelSettings(steps=50, guidance=3.0, fps=25),
        f"{_MANUAL}kandinsky_s2v.md",
        "KandinskyS2VPipeline",
        _KANDINSKY_S2V,
    ),
    KnownModel(
        "Echo",
        ModelSettings(size="1280x736", frames=241, fps=25),
        f"{_MANUAL}echo.md",
        "EchoPipeline",
        _heads(32) | {"num_layers": 48},
        distilled=True,
    ),
    KnownModel(
        "CogVideoX 1.5", ModelSettings(fps=16), "THUDM/CogVideo README.md", "CogVideoX", {"patch_size_t": 2}
    ),
)

# Of these families only the frame rate is known, or the pipeline's own defaults are right in all else.
_FRAME_RATES = (
    ("Wan-Animate-2", 24, f"{_MANUAL}wan_animate_2.md", "WanAnimate2"),
    ("Wan 2.2 Animate", 30, "Wan-Video/Wan2.2 wan/configs/wan_animate_14B.py", "WanAnimate"),
    ("Wan", 16, "Wan-Video/Wan2.1 wan/configs/shared_config.py", "Wan"),
    ("HunyuanVideo 1.5", 24, "Tencent-Hunyuan/HunyuanVideo-1.5 generate.py", "HunyuanVideo15"),
    ("FramePack", 30, "lllyasviel/FramePack demo_gradio.py", "HunyuanVideoFramepack"),
    ("HunyuanVideo", 24, "Tencent-Hunyuan/HunyuanVideo sample_video.py", "Hunyuan(Video|Skyreels)"),
    ("CogVideoX", 8, "THUDM/CogVideo inference/cli_demo.py", "CogVideoX"),
    ("Mochi 1", 30, "genmoai/mochi src/genmo/lib/utils.py", "Mochi"),
    ("SkyReels V2", 24, "SkyworkAI/SkyReels-V2 generate_video.py", "SkyReelsV2"),
    ("Allegro", 15, "rhymes-ai/Allegro single_inference.py", "Allegro"),
    ("ConsisID", 8, "PKU-YuanGroup/ConsisID infer.py", "ConsisID"),
    ("AnimateDiff", 8, "guoyww/AnimateDiff animatediff/utils/util.py", "AnimateDiff"),
    ("EasyAnimate 5.1", 8, f"{_EXAMPLE}easyanimate/pipeline_easyanimate.py", "EasyAnimate"),
    ("Helios", 24, f"{_EXAMPLE}helios/pipeline_helios.py", "Helios"),
    ("Kandinsky 5", 24, f"{_EXAMPLE}kandinsky5/pipeline_kandinsky.py", "Kandinsky5[TI]2V"),
    ("Kandinsky 6 SR", 24, f"{_EXAMPLE}kandinsky6/pipeline_kandinsky6_sr.py", "Kandinsky6SR"),
    ("LTX-2", 24, f"{_BLOCKS}ltx2/before_denoise.py", "LTX25?Pipeline"),
    ("Lucy Edit", 24, f"{_EXAMPLE}lucy/pipeline_lucy_edit.py", "LucyEdit"),
    ("Motif-Video", 24, f"{_EXAMPLE}motif_video/pipeline_motif_video.py", "MotifVideo"),
)

KNOWN_MODELS = (
    *_IMAGE_MODELS,
    *_VIDEO_MODELS,
    *(KnownModel(name, ModelSettings(fps=fps), source, start) for name, fps, source, start in _FRAME_RATES),
)
