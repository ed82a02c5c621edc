"""Stands in for torchaudio, which the worker does not have, in a function that needs only its spectrogram."""

import builtins
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers.audio_utils import mel_filter_bank


class MelSpectrogram(nn.Module):
    """From [channel, sample] to [channel, band, time]. The arguments have torchaudio's names."""

    filters: torch.Tensor
    window: torch.Tensor

    def __init__(
        self,
        *,
        sample_rate: int,
        n_mels: int,
        f_min: float,
        f_max: float,
        norm: str | None,
        mel_scale: str,
        window_fn: Callable[[int], torch.Tensor],
        power: float,
        **stft: Any,
    ) -> None:
        super().__init__()
        bank = mel_filter_bank(stft["n_fft"] // 2 + 1, n_mels, f_min, f_max, sample_rate, norm, mel_scale)
        self.register_buffer("filters", torch.from_numpy(bank).float().T)
        self.register_buffer("window", window_fn(stft["win_length"]))
        self._power, self._stft = power, stft

    def forward(self, waveform: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(waveform, window=self.window, return_complex=True, **self._stft)
        return self.filters @ spectrum.abs() ** self._power


def without_torchaudio(function: Any) -> Any:
    """A copy of a function, in which `import torchaudio` gives the stand-in. No other code sees that."""

    def load(name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "torchaudio":
            return SimpleNamespace(transforms=SimpleNamespace(MelSpectrogram=MelSpectrogram))
        return builtins.__import__(name, *args, **kwargs)

    names = function.__globals__ | {"__builtins__": vars(builtins) | {"__import__": load}}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)
