"""From accelerator.type to an open platform."""

from collections.abc import Callable
from importlib.metadata import entry_points

from diffusion_api.fields import quantity
from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.spec import Accelerator
from diffusion_api.validation import suggest
from diffusion_worker.platforms.base import Platform
from diffusion_worker.platforms.cuda import Cuda, Rocm
from diffusion_worker.platforms.emulated import Cpu, Emulated
from diffusion_worker.platforms.torch_device import Musa, Npu, Xpu

# A plug-in's entry point is named for its accelerator.type. Called with a device index, it gives a Platform.
ENTRY_POINTS = "diffusion_operator.platforms"


def open_platform(accelerator: Accelerator, index: int = 0) -> Platform:
    built_in: dict[str, Callable[[int], Platform]] = {
        kind.name: kind for kind in (Cuda, Rocm, Xpu, Npu, Musa)
    }
    built_in["cpu"] = lambda _: Cpu()
    built_in["emulated"] = lambda _: Emulated(float(quantity(accelerator.link_rate or 0)))
    name, plug_ins = accelerator.type, entry_points(group=ENTRY_POINTS)
    if name not in built_in and name not in plug_ins.names:
        advice = suggest(name, [*built_in, *sorted(plug_ins.names)])
        raise Failure(Reason.PLATFORM_UNKNOWN, f"There is no platform '{name}'. {advice}")
    try:
        return (built_in.get(name) or plug_ins[name].load())(index)
    except Failure:
        raise
    except Exception as error:
        raise Failure(
            Reason.ACCELERATOR_MISSING, f"Platform {name} did not open: {describe(error)}"
        ) from error
