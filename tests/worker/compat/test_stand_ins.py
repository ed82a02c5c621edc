"""What stands in for torchaudio's spectrogram and for LTX-2.5's attention gives their results."""

import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.ltx2_diffusion_decoder import LTX2VideoVaeNeighborhoodAttention
from transformers import audio_utils

from diffusion_worker.compat import mel_spectrogram, neighborhood_attention


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("grid", "window"), [((3, 5, 19), (3, 5, 7)), ((13, 11, 3), (11, 3, 2))])
@torch.no_grad()
def test_attention_in_tiles_equals_diffusers_own(grid, window):
    torch.manual_seed(0)
    attention, video = LTX2VideoVaeNeighborhoodAttention(32, window, head_dim=16), torch.randn(2, *grid, 32)
    expected = attention(video)
    attention.set_processor(neighborhood_attention.Processor())
    assert attention.build_block_mask(video) is None
    torch.testing.assert_close(attention(video), expected)


def test_the_spectrogram_equals_that_of_transformers():
    wave = np.random.default_rng(0).normal(0, 0.2, 4000).astype(np.float32)
    bank = audio_utils.mel_filter_bank(513, 64, 0, 8000, 16_000, "slaney", "slaney")
    expected = audio_utils.spectrogram(wave, audio_utils.window_function(1024), 1024, 160, mel_filters=bank)
    transform = mel_spectrogram.MelSpectrogram(
        sample_rate=16_000,
        n_mels=64,
        f_min=0,
        f_max=8000,
        norm="slaney",
        mel_scale="slaney",
        window_fn=torch.hann_window,
        power=1,
        n_fft=1024,
        win_length=1024,
        hop_length=160,
    )
    np.testing.assert_allclose(transform(torch.tensor(wave)[None])[0], expected, rtol=1e-4)
