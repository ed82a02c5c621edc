"""The values that validation accepts and this worker cannot run."""

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import WorkerSpec


def check_supported(spec: WorkerSpec) -> None:
    asked = {
        "parallel.dataParallelSize above 1": spec.parallel.data_parallel_size > 1,
        "parallel.tensorParallelSize above 1": spec.parallel.tensor_parallel_size > 1,
        "parallel.useHsdp": spec.parallel.use_hsdp,
        f"cache.backend: {spec.cache.backend}": spec.cache.backend != "none",
        "cache.promptEmbeddings": spec.cache.prompt_embeddings,
        f"quantization: {spec.quantization}": spec.quantization != "none",
    }
    if unsupported := ", ".join(name for name, on in asked.items() if on):
        raise Failure(Reason.NOT_IMPLEMENTED, f"This worker cannot run {unsupported}.")
