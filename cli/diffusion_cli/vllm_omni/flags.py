"""What is known of vLLM-Omni's flags: their spellings, their values, and advice for those with no equal."""

# The flags that some step converts.
CONVERTED = (
    "--diffusion-offload-config",
    "--enable-cpu-offload",
    "--enable-layerwise-offload",
    "--enable-distributed-layerwise-offload",
    "--dlo-use-allgather",
    "--dlo-resident-layers",
    "--dlo-host-registration-limit-gib",
    "--pin-cpu-memory",
    "--host-weight-runtime-mode",
    "--host-weight-runtime-root",
    "--data-parallel-size",
    "--tensor-parallel-size",
    "--sequence-parallel-size",
    "--num-gpus",
    "--use-hsdp",
    "--hsdp-shard-size",
    "--hsdp-replicate-size",
    "--cache-backend",
    "--cache-config",
    "--quantization",
    "--diffusion-quantization-config",
    "--diffusion-attention-backend",
    "--diffusion-attention-config",
    "--enforce-eager",
    "--dtype",
    "--revision",
    "--model-class-name",
    "--diffusers-load-kwargs",
    "--flow-shift",
    "--lora-path",
    "--lora-backend",
    "--lora-scale",
    "--default-sampling-params",
    "--diffusers-call-kwargs",
    "--max-generated-image-size",
    "--served-model-name",
    "--api-key",
    "--hf-token",
    "--init-timeout",
)

# Other names of a flag, and the variables that stand for one.
SPELLINGS = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-dac": "--diffusion-attention-config",
    "--dac": "--diffusion-attention-config",
    "--ulysses-degree": "--usp",
    "--ring-degree": "--ring",
    "--quantization-config": "--diffusion-quantization-config",
    "DIFFUSION_ATTENTION_BACKEND": "--diffusion-attention-backend",
    "DIFFUSION_CACHE_BACKEND": "--cache-backend",
    "HF_TOKEN": "--hf-token",
    "VLLM_API_KEY": "--api-key",
}

# The flags that take no value. `--no-NAME` turns each of them off.
SWITCHES = frozenset(
    {
        "--omni",
        "--enable-cpu-offload",
        "--enable-layerwise-offload",
        "--enable-distributed-layerwise-offload",
        "--dlo-use-allgather",
        "--pin-cpu-memory",
        "--use-hsdp",
        "--enforce-eager",
        "--trust-remote-code",
        "--vae-use-tiling",
        "--vae-use-slicing",
        "--step-execution",
        "--log-stats",
    }
)
OPPOSITES = {"--dlo-no-use-allgather": "--dlo-use-allgather"}

# The flags that take several values.
LISTS = frozenset({"--lora-path", "--served-model-name", "--api-key"})

# The flags that split one request over several GPUs. A worker has an equal for those that split its tokens.
TOKEN_SPLITS = ("--usp", "--ring")
SPLITS = (*TOKEN_SPLITS, "--cfg-parallel-size", "--pipeline-parallel-size")

# Flags that are converted only together with another.
NEEDS = {
    "--host-weight-runtime-root": "--host-weight-runtime-mode preferred or required",
    "--hsdp-shard-size": "--use-hsdp",
    "--hsdp-replicate-size": "--use-hsdp",
    "--lora-backend": "--lora-path",
    "--lora-scale": "--lora-path",
}

# Flags whose job something else does here.
NOT_NEEDED = {
    "--host": "Clients reach the workers through the resource's Service.",
    "--port": "The resource's Service listens on port 80.",
    "--log-stats": "A worker logs every request, and always serves /metrics.",
    "--step-execution": "A worker can always cancel a request between two steps.",
    "--ulysses-mode": "A worker always splits any number of tokens and of heads.",
    "CUDA_VISIBLE_DEVICES": "Kubernetes chooses the GPUs.",
}

_NOT_READ = "Its settings are not read. Give those of the diffusion stage as flags."
_ONE_GPU = "Each request runs its text encoders and its VAE on one GPU."

# What to do without a flag that has no equal.
ADVICE = {
    "--vae-use-slicing": "model.vaeTiling turns on slicing together with tiling.",
    "--boundary-ratio": "The model's own ratio applies, unless a request sends boundary_ratio.",
    "--trust-remote-code": "A worker runs only the classes of diffusers and transformers.",
    "--gpu-memory-utilization": "accelerator.memoryBudget sets a limit in bytes.",
    "--download-dir": "model.cacheClaimName keeps downloads in a PVC.",
    "--max-num-seqs": "With a streamed DiT, serving.maxConcurrentRequests runs several requests at once.",
    "--stage-init-timeout": "rollout.startupTimeoutSeconds limits the whole start.",
    "--auxiliary-text-encoder": "Give its URI in model.components, under the encoder's name in the pipeline.",
    "--diffusion-load-format": "A worker always loads a diffusers pipeline.",
    "--vae-patch-parallel-size": _ONE_GPU,
    "--text-encoder-tp-size": _ONE_GPU,
    "--config": _NOT_READ,
    "--deploy-config": _NOT_READ,
    "--stage-configs-path": _NOT_READ,
    "--stage-overrides": _NOT_READ,
    "ASCEND_RT_VISIBLE_DEVICES": "Kubernetes chooses the devices. Set accelerator.type: npu.",
    "HIP_VISIBLE_DEVICES": "Kubernetes chooses the GPUs. Set accelerator.type: rocm.",
}

KNOWN = frozenset(
    name
    for name in (*CONVERTED, *SPELLINGS, *SWITCHES, *OPPOSITES, *SPLITS, *NOT_NEEDED, *ADVICE)
    if name.startswith("--")
)
