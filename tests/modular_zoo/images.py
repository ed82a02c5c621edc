"""The modular families that make images."""

import diffusers as d

from tests import zoo
from tests.modular_zoo import parts
from tests.modular_zoo.family import Family
from tests.zoo import LAYERS, PICTURE, WIDTH, heads


def flux():
    return parts.own(zoo.flux()) | {"vae": zoo.vae(stages=4, shift_factor=0.1)}


def qwen_image():
    sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": WIDTH, "axes_dims_rope": (4, 6, 6)}
    return {
        "text_encoder": parts.qwen25_vl(),
        "tokenizer": parts.qwen_tokenizer(),
        "transformer": d.QwenImageTransformer2DModel(num_layers=LAYERS, **sizes, **heads()),
        "vae": zoo.causal_vae(d.AutoencoderKLQwenImage),
        "scheduler": zoo.FLOW(use_dynamic_shifting=True),
    }


EDIT = PICTURE | {"image": parts.photo()}
INPAINT = EDIT | {"mask_image": parts.mask(), "output_type": "pil"}  # Qwen-Image inpaints to no other type.
FAMILIES = {
    "modular-flux": Family(
        "Flux", "FluxModularPipeline", flux, {"text2image": PICTURE, "image2image": EDIT}, everyday=True
    ),
    "modular-qwen-image": Family(
        "Qwen-Image",
        "QwenImageModularPipeline",
        qwen_image,
        {"text2image": PICTURE, "image2image": EDIT, "inpainting": INPAINT},
        everyday=True,
    ),
}
