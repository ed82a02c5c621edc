"""attentionBackend: chooses the attention kernel of the DiTs."""

from collections.abc import Mapping
from typing import Any

from diffusion_api.reasons import Failure, Reason
from diffusion_api.validation import suggest
from diffusion_worker.acceleration import flex_attention
from diffusion_worker.compat import diffusers_compat
from diffusion_worker.platforms.base import Platform


def check_backend(backend: str | None, platform: Platform | type[Platform]) -> None:
    """Raises a Failure if the platform does not offer the attention backend, or if its package is missing."""
    if backend is None:
        return
    if backend not in platform.attention_backends:
        offered = sorted(platform.attention_backends)
        near = suggest(backend, offered)
        advice = f"{near} It has: {', '.join(offered)}." if near.startswith("Did") else near
        raise Failure(Reason.ATTENTION_BACKEND_UNSUPPORTED, f"{platform.name} has no {backend}. {advice}")
    try:
        diffusers_compat.check_attention_requirements(backend)
    except (RuntimeError, ValueError) as error:
        raise Failure(Reason.ATTENTION_BACKEND_UNSUPPORTED, str(error)) from error


def check_models(backend: str | None, dits: Mapping[str, Any]) -> None:
    """Raises a Failure for a DiT on which diffusers would accept an attention backend and change nothing."""
    for name, dit in dits.items():
        if backend and backend != "native" and not diffusers_compat.has_attention_backends(dit):
            message = f"The attention of {name} ({type(dit).__name__}) is always native."
            raise Failure(Reason.ATTENTION_BACKEND_UNSUPPORTED, message, name)


def set_backend(backend: str | None, dits: Mapping[str, Any]) -> None:
    flex_attention.install()  # Some models use that backend, whichever is set.
    for dit in dits.values():
        if backend and diffusers_compat.has_attention_backends(dit):
            dit.set_attention_backend(backend)
