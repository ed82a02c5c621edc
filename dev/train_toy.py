"""Trains the demo's model: a tiny FluxPipeline that draws coloured shapes. `python -m dev.train_toy FOLDER`

It is seeded, needs no download, and takes about twenty minutes on one CPU core.
"""

import math
import string
import sys
from collections.abc import Callable, Iterable
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor
from torch.nn.functional import mse_loss

SIDE, TEXT_TOKENS = 64, 512
COLOURS = {
    "red": (0.9, 0.1, 0.1),
    "green": (0.1, 0.7, 0.2),
    "blue": (0.1, 0.2, 0.9),
    "yellow": (0.95, 0.85, 0.1),
    "purple": (0.6, 0.1, 0.7),
    "black": (0.05, 0.05, 0.05),
}
# The signed distance from each shape's edge, for a shape of size r.
SHAPES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "circle": lambda x, y, r: torch.hypot(x, y) - r,
    "square": lambda x, y, r: torch.maximum(x.abs(), y.abs()) - 0.85 * r,
    "triangle": lambda x, y, r: torch.maximum(0.866 * x.abs() - 0.5 * (y - 0.3 * r), y - 0.3 * r) - 0.58 * r,
}
PROMPTS = [f"a {colour} {shape}" for colour in COLOURS for shape in SHAPES]


def draw(count: int) -> tuple[Tensor, Tensor]:
    """Pictures in [-1, 1], and the index of each one's prompt."""
    labels = torch.randint(len(PROMPTS), (count,))
    grid = torch.arange(SIDE) + 0.5 - SIDE / 2
    shift, size = torch.rand(2, count, 1, 1) * 10 - 5, torch.rand(count, 1, 1) * 6 + 17
    x, y = torch.broadcast_tensors(grid[None, None, :] - shift[0], grid[None, :, None] - shift[1])
    distances = torch.stack([shape(x, y, size) for shape in SHAPES.values()])
    inside = (0.5 - distances[labels % len(SHAPES), torch.arange(count)]).clamp(0, 1)[:, None]
    colour = torch.tensor(list(COLOURS.values()))[labels // len(SHAPES), :, None, None]
    return (inside * colour + (1 - inside) * 0.95) * 2 - 1, labels


def build() -> Any:
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    clip_vocab = {token: n for n, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    words = [
        (word, 0.0) for word in ("<pad>", "</s>", "<unk>", "▁", *(f"▁{w}" for w in ("a", *COLOURS, *SHAPES)))
    ]
    clip = transformers.CLIPTextConfig(
        vocab_size=len(clip_vocab),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    t5 = transformers.T5Config(vocab_size=len(words), d_model=32, d_kv=16, d_ff=64, num_layers=4, num_heads=2)
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        tokenizer=transformers.CLIPTokenizer(vocab=clip_vocab, merges=[], model_max_length=77),
        tokenizer_2=transformers.T5Tokenizer(vocab=words, extra_ids=0, model_max_length=TEXT_TOKENS),
        text_encoder=transformers.CLIPTextModel(clip),
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            block_out_channels=(8, 16, 24),
            latent_channels=4,
            norm_num_groups=2,
            mid_block_add_attention=False,
            sample_size=SIDE,
            shift_factor=0.0,
        ),
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=2,
            num_single_layers=6,
            attention_head_dim=32,
            num_attention_heads=2,
            joint_attention_dim=32,
            pooled_projection_dim=32,
            axes_dims_rope=(4, 14, 14),
        ),
    )


def fit(name: str, parameters: Iterable[Tensor], loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    weights = list(parameters)
    optimiser = torch.optim.AdamW(weights, rate, betas=(0.9, 0.99), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rate, steps, pct_start=0.05, cycle_momentum=False
    )
    for step in range(steps):
        optimiser.zero_grad()
        (value := loss()).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        schedule.step()
        if step % 200 == 0:
            print(f"{name} {step}/{steps}: loss {value.item():.4f}", flush=True)


def train_vae(vae: Any) -> None:
    def loss() -> Tensor:
        pictures, _ = draw(8)
        posterior = vae.encode(pictures).latent_dist
        kl: Tensor = posterior.kl().mean()
        return mse_loss(vae.decode(posterior.sample()).sample, pictures) + 2e-6 * kl

    fit("VAE", vae.parameters(), loss, 1500, 3e-3)
    with torch.no_grad():
        latents = vae.encode(draw(256)[0]).latent_dist.mean
    vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())


def train_transformer(pipe: Any) -> None:
    vae, side, kept, batch = pipe.vae, SIDE // pipe.vae_scale_factor, 5, 24
    with torch.no_grad():
        drawn = [draw(256) for _ in range(16)]
        encoded = torch.cat([vae.encode(pictures).latent_dist.mean for pictures, _ in drawn])
        scaled = (encoded - vae.config.shift_factor) * vae.config.scaling_factor
        latents = pipe._pack_latents(scaled, len(scaled), 4, side, side)
        labels = torch.cat([labels for _, labels in drawn])
        # Flux pads each prompt to 512 tokens. Without T5's position bias all pads come out alike, so in
        # training one pad stands for them all, with its attention weighted by their number.
        pipe.text_encoder_2.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.zero_()
        text = pipe._get_t5_prompt_embeds(PROMPTS, max_sequence_length=TEXT_TOKENS)[:, :kept]
    weighting = torch.zeros(1, 1, 1, kept + latents.shape[1])
    weighting[..., kept - 1] = math.log(TEXT_TOKENS - kept + 1)
    positions = pipe._prepare_latent_image_ids(1, side // 2, side // 2, "cpu", torch.float32)
    tokens = pipe.tokenizer(PROMPTS, padding=True, return_tensors="pt").input_ids

    def loss() -> Tensor:
        chosen = torch.randint(len(latents), (batch,))
        clean, noise = latents[chosen], torch.randn(batch, *latents.shape[1:])
        level = torch.sigmoid(1.2 * torch.randn(batch) + 1)  # The shape is decided at high noise.
        velocity = pipe.transformer(
            hidden_states=torch.lerp(clean, noise, level[:, None, None]),
            timestep=level,
            encoder_hidden_states=text[labels[chosen]],
            pooled_projections=pipe.text_encoder(tokens).pooler_output[labels[chosen]],
            txt_ids=torch.zeros(kept, 3),
            img_ids=positions,
            joint_attention_kwargs={"attention_mask": weighting},
        ).sample
        return mse_loss(velocity, noise - clean)

    fit("DiT", [*pipe.transformer.parameters(), *pipe.text_encoder.parameters()], loss, 5000, 2e-3)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    toy = build()
    train_vae(toy.vae)
    train_transformer(toy)
    toy.save_pretrained(sys.argv[1])
