"""The benchmarks. Performance targets live here and in docs/performance.md, never in timed tests."""

import os
from importlib.util import find_spec

from diffusion_worker.compat.optional_imports import import_bitsandbytes

# As in a rank. transformers would otherwise download kernels from the Hub.
os.environ |= {"USE_HUB_KERNELS": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}

# Otherwise diffusers imports it, and on some CPUs that asks the Hub for a kernel.
if find_spec("bitsandbytes"):
    import_bitsandbytes()
