"""The tiny components and inputs that several modular families share. tests/zoo.py has more."""

import string

import numpy as np
import transformers as t
from PIL import Image
from tokenizers import pre_tokenizers

from tests.zoo import LAYERS, WIDTH, decoder_sizes

_MARKS = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
_TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"<|{mark}|>" for mark in _MARKS)]
_IDS = {mark: _TOKENS.index(f"<|{mark}|>") for mark in _MARKS}
VISION_TOKEN_IDS = {
    "image_token_id": _IDS["image_pad"],
    "video_token_id": _IDS["video_pad"],
    "vision_start_token_id": _IDS["vision_start"],
    "vision_end_token_id": _IDS["vision_end"],
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for c in m.content %}"
    "{% if c.type == 'text' %}{{ c.text }}"
    "{% else %}<|vision_start|><|{{ c.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def photo(seed=0, size=(32, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def mask(size=(32, 32)):
    """White, and so to be repainted, on the left half."""
    image = Image.new("L", size)
    image.paste(255, (0, 0, size[0] // 2, size[1]))
    return image


def own(pipeline):
    """The components that a standard pipeline of tests/zoo.py has."""
    return {name: part for name, part in pipeline.components.items() if part is not None}


def qwen_tokenizer(**options):
    """One token for each byte, and Qwen's marks for turns, images and videos."""
    tokenizer = t.Qwen2Tokenizer(vocab={token: n for n, token in enumerate(_TOKENS)}, merges=[], **options)
    tokenizer.add_tokens(_TOKENS[-len(_MARKS) :], special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def qwen_text_sizes(layers=LAYERS):
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 10_000.0}
    ends = {"bos_token_id": _IDS["endoftext"], "eos_token_id": _IDS["im_end"]}
    return decoder_sizes(layers) | ends | {"rope_parameters": rope}


def qwen35_text_sizes():
    """Three layers of linear attention, and one of full attention."""
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    linear |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    return qwen_text_sizes() | linear | {"partial_rotary_factor": 1.0}


def qwen_vision_sizes():
    return {
        "depth": LAYERS,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": WIDTH,
    }


def qwen25_vl(layers=LAYERS):
    vision = qwen_vision_sizes() | {"fullatt_block_indexes": [1]}
    config = t.Qwen2_5_VLConfig(text_config=qwen_text_sizes(layers), vision_config=vision, **VISION_TOKEN_IDS)
    return t.Qwen2_5_VLForConditionalGeneration(config)


def qwen3_vl(layers=LAYERS, kind=t.Qwen3VLForConditionalGeneration):
    vision = qwen_vision_sizes() | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 2]}
    return kind(
        t.Qwen3VLConfig(text_config=qwen_text_sizes(layers), vision_config=vision, **VISION_TOKEN_IDS)
    )


def _processor(kind, video_kind, patch_size, tokens):
    """It scales an image down to at most `tokens` tokens."""
    area = (2 * patch_size) ** 2
    sizes = {"patch_size": patch_size, "size": {"shortest_edge": area, "longest_edge": tokens * area}}
    return kind(
        t.Qwen2VLImageProcessor(**sizes), qwen_tokenizer(), video_kind(**sizes), chat_template=CHAT_TEMPLATE
    )


def qwen25_vl_processor(kind=t.Qwen2VLProcessor, tokens=16):
    return _processor(kind, t.Qwen2VLVideoProcessor, 14, tokens)


def qwen3_vl_processor(tokens=16):
    return _processor(t.Qwen3VLProcessor, t.Qwen3VLVideoProcessor, 16, tokens)


def brief(model):
    """Make a language model answer with a few letters. With random weights, it would never stop."""
    answers = {*(_TOKENS.index(letter) for letter in string.ascii_lowercase), _IDS["im_end"]}
    model.generation_config.update(
        suppress_tokens=[n for n in range(model.config.get_text_config().vocab_size) if n not in answers],
        eos_token_id=_IDS["im_end"],
        pad_token_id=_IDS["endoftext"],
        min_new_tokens=3,
        exponential_decay_length_penalty=(3, 100.0),
    )
    return model
