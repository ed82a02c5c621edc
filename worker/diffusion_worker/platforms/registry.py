"""Finds the platform that accelerator.type names, whether built in or a plug-in, and opens it."""

from importlib.metadata import entry_points

from diffusion_api.fields import quantity
from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.spec import Accelerator
from diffusion_api.validation import suggest
from diffusion_worker.platforms.base import Platform
from diffusion_worker.platforms.cuda import Cuda, Rocm
from diffusion_worker.platforms.emulated import Cpu, Emulated
from diffusion_worker.platforms.torch_device import Musa, Npu, Xpu

# A plug-in's entry point is named for its accelerator.type, and is a subclass of Platform.
ENTRY_POINTS = "diffusion_operator.platforms"
_BUILT_IN: dict[str, type[Platform]] = {
    kind.name: kind for kind in (Cuda, Rocm, Xpu, Npu, Musa, Cpu, Emulated)
}


def platform_class(name: str) -> type[Platform]:
    """The class of the named platform. Its attributes can be read without opening a device."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    plug_ins = entry_points(group=ENTRY_POINTS)
    if name not in plug_ins.names:
        advice = suggest(name, [*_BUILT_IN, *sorted(plug_ins.names)])
        raise Failure(Reason.PLATFORM_UNKNOWN, f"There is no platform '{name}'. {advice}")
    try:
        plug_in: type[Platform] = plug_ins[name].load()
    except Exception as error:
        message = f"The plug-in {name} did not load: {describe(error)}"
        raise Failure(Reason.PLATFORM_UNKNOWN, message) from error
    return plug_in


def open_platform(accelerator: Accelerator, index: int = 0) -> Platform:
    kind = platform_class(accelerator.type)
    try:
        if kind is Emulated:
            capacity = int(quantity(accelerator.device_memory or 0)) or None
            return Emulated(index, float(quantity(accelerator.link_rate or 0)), capacity)
        return kind(index)
    except Failure:
        raise
    except Exception as error:
        message = f"Platform {accelerator.type} did not open: {describe(error)}"
        raise Failure(Reason.ACCELERATOR_MISSING, message) from error
