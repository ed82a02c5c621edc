"""The catalogue of reason codes, which name every refusal, warning, fallback and failure.

Each code's meaning and hint are defined once, here. The message that accompanies a code gives the facts of
one occurrence.
"""

from enum import Enum, StrEnum
from typing import Self


class ReasonKind(Enum):
    """The category of a reason, which decides what follows from it. The values are headings in the docs."""

    REFUSAL = "The spec is refused"
    WARNING = "Work goes on, with a warning"
    FALLBACK = "A worker serves in another way than asked"
    ADVICE = "A worker serves as asked, and could be faster"
    FATAL = "A worker cannot run, and a retry will not fix it"
    TRANSIENT = "Workers are not ready, and may become so without help"
    STATE = "All is as asked"


class Reason(StrEnum):
    """A reason code, with its category, its meaning, and a hint on how to fix it."""

    kind: ReasonKind
    meaning: str
    hint: str

    def __new__(cls, code: str, kind: ReasonKind, meaning: str, hint: str = "") -> Self:
        member = str.__new__(cls, code)
        member._value_ = code
        member.kind, member.meaning, member.hint = kind, meaning, hint
        return member

    ALLGATHER_CACHE_CONFLICT = (
        "AllGatherCacheConflict",
        ReasonKind.REFUSAL,
        "cache.backend cannot be used with AllGather (offload.layerOptions.*.weightTransfer, or "
        "legacyOffload.dloUseAllgather) when parallel.dataParallelSize is above 1: each rank group would "
        "skip different blocks, and so need different collectives.",
        "Use weightTransfer: rank-local (or dloUseAllgather: false), or cache.backend: none, or "
        "dataParallelSize: 1 with more replicas.",
    )
    POOL_OWNS_FIELD = (
        "PoolOwnsField",
        ReasonKind.REFUSAL,
        "A member of a pool sets a field that belongs to the pool's pods, which all members share.",
        "Move the field to the DiffusionPool, or remove spec.pool to give the model pods of its own.",
    )
    NOT_IN_A_POOL = (
        "NotSupportedInPool",
        ReasonKind.REFUSAL,
        "A member of a pool asks for something that only a resource with its own pods can have.",
        "Remove the field, or remove spec.pool.",
    )
    CLAIM_NOT_IN_POOL = (
        "ClaimNotInPool",
        ReasonKind.REFUSAL,
        "A member's pvc:// URI names a PersistentVolumeClaim that its pool's pods do not mount.",
        "Add the PVC to the pool's claimNames, which replaces its pods, or copy the files to one of those.",
    )
    ALLGATHER_PROMPT_CACHE_CONFLICT = (
        "AllGatherPromptCacheConflict",
        ReasonKind.REFUSAL,
        "cache.promptEmbeddings cannot be used with offload.layerOptions.text_encoder.weightTransfer: "
        "allgather when parallel.dataParallelSize is above 1: a hit in one rank group would skip its "
        "collectives.",
        "Use weightTransfer: rank-local for text_encoder, or cache.promptEmbeddings: false, or "
        "dataParallelSize: 1 with more replicas.",
    )
    RESIDENT_LAYERS_NEED_RANK_LOCAL = (
        "ResidentLayersNeedRankLocal",
        ReasonKind.REFUSAL,
        "offload.layerOptions.dit.residentLayers (or legacyOffload.dloResidentLayers) cannot be used with "
        "AllGather on the DiT.",
        "Use weightTransfer: rank-local (or dloUseAllgather: false; it defaults to true), or no resident "
        "layers.",
    )
    RESIDENT_LAYERS_ONLY_FOR_DIT = (
        "ResidentLayersOnlyForDit",
        ReasonKind.REFUSAL,
        "offload.layerOptions.text_encoder.residentLayers is above 0, but only a DiT has resident layers.",
        "Remove it, or take text_encoder out of offload.components to keep all of it on the device.",
    )
    LAYER_OPTIONS_NEED_LAYER_MODE = (
        "LayerOptionsNeedLayerMode",
        ReasonKind.REFUSAL,
        "offload.layerOptions is set, but offload.mode is module, which moves whole components, or auto, "
        "which chooses all options but weightTransfer: allgather itself.",
        "Use mode: layer, or remove layerOptions. With mode: auto, keep only those that ask for allgather.",
    )
    LAYER_OPTIONS_FOR_UNSELECTED_COMPONENT = (
        "LayerOptionsForUnselectedComponent",
        ReasonKind.REFUSAL,
        "offload.layerOptions names a component that is not in offload.components.",
        "Add the component to components, or remove its options.",
    )
    LEGACY_OPTION_CONFLICT = (
        "LegacyOptionConflict",
        ReasonKind.REFUSAL,
        "offload is set beside a non-default legacyOffload.dloUseAllgather, dloResidentLayers, "
        "dloHostRegistrationLimitGib or hostWeightRuntimeMode.",
        "Remove those options and use offload.layerOptions, or remove offload.",
    )
    LEGACY_STRATEGY_CONFLICT = (
        "LegacyStrategyConflict",
        ReasonKind.REFUSAL,
        "offload and the legacyOffload.enable* flags ask for different strategies.",
        "Remove the flags, or remove offload.",
    )
    ALLGATHER_HSDP_CONFLICT = (
        "AllGatherHsdpConflict",
        ReasonKind.REFUSAL,
        "parallel.useHsdp cannot be used with AllGather (offload.layerOptions.*.weightTransfer, or "
        "legacyOffload.dloUseAllgather): the weights would be sharded twice.",
        "Use weightTransfer: rank-local (or dloUseAllgather: false), or useHsdp: false.",
    )
    CONCURRENCY_NEEDS_STREAMING = (
        "ConcurrencyNeedsStreaming",
        ReasonKind.REFUSAL,
        "serving.maxConcurrentRequests above 1 lets requests share the copies of streamed blocks, and this "
        "spec does not stream the DiT.",
        "Use offload.mode: layer or auto with dit among its components, or maxConcurrentRequests: 1.",
    )
    CONCURRENCY_COLLECTIVE_CONFLICT = (
        "ConcurrencyCollectiveConflict",
        ReasonKind.REFUSAL,
        "serving.maxConcurrentRequests above 1 cannot be used with AllGather, useHsdp, tensor parallelism or "
        "context parallelism: the ranks would reach their collectives in different orders.",
        "Use rank-local transfer with dataParallelSize alone, or maxConcurrentRequests: 1.",
    )
    HSDP_CACHE_CONFLICT = (
        "HsdpCacheConflict",
        ReasonKind.REFUSAL,
        "cache.backend cannot be used with parallel.useHsdp when parallel.dataParallelSize is above 1: "
        "FSDP2 gathers each block, and the ranks would skip different ones.",
        "Use cache.backend: none, or useHsdp: false, or dataParallelSize: 1.",
    )
    HSDP_CONFLICT = (
        "HsdpConflict",
        ReasonKind.REFUSAL,
        "parallel.useHsdp cannot be used with quantization or with module offload of the DiT when "
        "parallel.dataParallelSize or contextParallelSize is above 1: FSDP2 shards plain tensors, and never "
        "holds a whole DiT.",
        "Use offload.mode: layer and quantization: none, or AllGather in place of useHsdp.",
    )
    FP8_CONFLICT = (
        "Fp8Conflict",
        ReasonKind.REFUSAL,
        "quantization: fp8-dynamic needs a DiT in bfloat16, on an NVIDIA GPU or the emulated device.",
        "Use accelerator.type: cuda and model.dtype: bfloat16, or quantization: fp8.",
    )
    TENSOR_PARALLEL_CONFLICT = (
        "TensorParallelConflict",
        ReasonKind.REFUSAL,
        "parallel.tensorParallelSize is above 1 beside model.loras, or beside compile with first_block or "
        "cache_dit.",
        "Remove the setting that the message names, or use tensorParallelSize: 1.",
    )
    CONTEXT_PARALLEL_CONFLICT = (
        "ContextParallelConflict",
        ReasonKind.REFUSAL,
        "cache.backend: cache_dit cannot be used when parallel.contextParallelSize is above 1: each rank "
        "would decide from its own tokens which blocks to skip.",
        "Use cache.backend: first_block or mag_cache, on which the ranks agree, or contextParallelSize: 1.",
    )
    SCALE_TO_ZERO_NEEDS_GATEWAY = (
        "ScaleToZeroNeedsGateway",
        ReasonKind.REFUSAL,
        "autoscaling.minReplicas is 0 and gateway.expose is not set, so no request could wake the model.",
        "Set gateway.expose: true, or minReplicas: 1.",
    )
    FALLBACK_CERTAIN = (
        "FallbackCertain",
        ReasonKind.REFUSAL,
        "fallbackPolicy is Fail, but offload always falls back with quantization, parallel.useHsdp, "
        "parallel.tensorParallelSize above 1 or accelerator.type: cpu.",
        "Use fallbackPolicy: Allow, or remove that setting, or remove the offload.",
    )
    INVALID_FIELD = (
        "InvalidField",
        ReasonKind.REFUSAL,
        "A field is unknown or missing, or has a wrong type or value.",
        "Correct the field: `kubectl explain ddep.spec` lists them all.",
    )
    INVALID_NAME = (
        "InvalidName",
        ReasonKind.REFUSAL,
        "metadata.name also names a Service, so it has at most 63 lower-case letters, digits and '-', "
        "starts with a letter and does not end with '-'.",
        "Rename it: flux-1-dev, say, for flux.1-dev.",
    )
    INVALID_MANIFEST = (
        "InvalidManifest",
        ReasonKind.REFUSAL,
        "A file cannot be read as Kubernetes YAML or JSON, or is past a limit.",
        "Correct the file at the line named.",
    )
    OPTION_HAS_NO_EFFECT = (
        "OptionHasNoEffect",
        ReasonKind.WARNING,
        "A valid option does nothing beside the other settings.",
        "Remove the option, or add the setting that it needs.",
    )
    MANUAL_CHANGE_REVERTED = (
        "ManualChangeReverted",
        ReasonKind.WARNING,
        "The Deployment's pod template was changed directly, for example by `kubectl rollout undo`, and the "
        "operator puts its own back.",
        "Change the DiffusionDeployment instead. To go back, apply its earlier manifest.",
    )
    SUSPICIOUS_RESOURCES = (
        "SuspiciousResources",
        ReasonKind.WARNING,
        "A size in resources is below 1Mi, or a request is above its limit.",
        "Write sizes in Mi or Gi, and keep each request at or below its limit.",
    )
    NOT_LIVE = (
        "NotLive",
        ReasonKind.WARNING,
        "A change to LoRAs, defaults or limits cannot reach the running workers, so they are replaced.",
        "Keep LoRAs on a PVC that the pods mount already, and use a worker image as new as the operator.",
    )
    PREFLIGHT_SKIPPED = (
        "PreflightSkipped",
        ReasonKind.WARNING,
        "The Job that checks a change could not start in time, so the change was rolled out unchecked.",
        "Leave room for a small pod beside the workers.",
    )

    TENSOR_PARALLEL = (
        "TensorParallel",
        ReasonKind.FALLBACK,
        "Each rank holds a slice of the DiT, so the ordinary loader loads it. It is offloaded all the same.",
        "Nothing, if tensor parallelism is wanted. Otherwise use parallel.tensorParallelSize: 1.",
    )
    HSDP = (
        "Hsdp",
        ReasonKind.FALLBACK,
        "FSDP2 shards the DiT, so the ordinary loader loads it. It is offloaded all the same.",
        "AllGather moves the same bytes from one shared host copy: use it in place of parallel.useHsdp.",
    )
    ONLINE_QUANTIZATION = (
        "OnlineQuantization",
        ReasonKind.FALLBACK,
        "The DiT is quantised after the ordinary loader loads it. It is offloaded all the same.",
        "Nothing, if quantisation is wanted. Otherwise use quantization: none.",
    )
    NO_SAFETENSORS = (
        "NoSafetensors",
        ReasonKind.FALLBACK,
        "The component has only pickled (.bin) weights.",
        "Save the pipeline again with save_pretrained, which writes safetensors.",
    )
    CHECKPOINT_FILE_MISSING = (
        "CheckpointFileMissing",
        ReasonKind.FALLBACK,
        "A weight file or config that the pipeline needs is absent.",
        "Copy the whole checkpoint again, or correct model.variant.",
    )
    MISSING_BINDING = (
        "MissingBinding",
        ReasonKind.FALLBACK,
        "The checkpoint has no entry for some of the model's tensors.",
        "Use weights that were saved from this config, in diffusers' layout.",
    )
    AMBIGUOUS_BINDING = (
        "AmbiguousBinding",
        ReasonKind.FALLBACK,
        "The checkpoint has two entries for one tensor.",
        "Remove the duplicate, or save the pipeline again with save_pretrained.",
    )
    SHAPE_MISMATCH = (
        "ShapeMismatch",
        ReasonKind.FALLBACK,
        "A tensor's shape in the checkpoint differs from the model's.",
        "Use the config.json that was saved with these weights.",
    )
    DTYPE_MISMATCH = (
        "DtypeMismatch",
        ReasonKind.FALLBACK,
        "The checkpoint's dtype is not the one the model runs in, so the weights are cast while loading.",
        "Use model.dtype: auto, or a checkpoint or model.variant saved in the dtype that you run.",
    )
    CUSTOM_WEIGHT_LOADER = (
        "CustomWeightLoader",
        ReasonKind.FALLBACK,
        "The weights need a loader of their own: they are pre-quantised, or fused while loading.",
        "Use a checkpoint with plain floating-point weights.",
    )
    OFFLOAD_UNSUPPORTED = (
        "OffloadUnsupported",
        ReasonKind.FALLBACK,
        "The platform cannot offload, so the model is served without.",
        "Choose an accelerator.type with a device, or remove the offload.",
    )
    NOT_STREAMABLE = (
        "NotStreamable",
        ReasonKind.FALLBACK,
        "No list of blocks was found. With legacyOffload the component stays on the device; with offload "
        "the worker exits.",
        "Set role or blocks in model.components, or use offload.mode: module.",
    )
    PIN_BUDGET_EXCEEDED = (
        "PinBudgetExceeded",
        ReasonKind.FALLBACK,
        "Some blocks go through staging buffers, because pinning them would pass the budget.",
        "Raise the memory in resources, or legacyOffload.dloHostRegistrationLimitGib where it is set.",
    )
    PINNING_FAILED = (
        "PinningFailed",
        ReasonKind.FALLBACK,
        "The driver refused to pin host memory, so some blocks go through staging buffers.",
        "Check the node's free memory and locked-memory limit, or set offload.pinMemory: false.",
    )
    COMPRESSION_UNAVAILABLE = (
        "CompressionUnavailable",
        ReasonKind.FALLBACK,
        "offload.compression is lossless, but a component's blocks stay plain.",
        "Remove the cause that the message names, or set offload.compression: auto.",
    )
    HOST_STORE_UNAVAILABLE = (
        "HostStoreUnavailable",
        ReasonKind.FALLBACK,
        "A shared host store was asked for and cannot be used, so the worker holds a private copy.",
        "Set hostStore.claimName to a PVC with room that the worker's user may write to, or ask for no "
        "store.",
    )
    HOST_STORE_STAGED = (
        "HostStoreStaged",
        ReasonKind.FALLBACK,
        "The host store is not on tmpfs, so it cannot be pinned and its blocks go through staging buffers.",
        "Put the store's volume on tmpfs, or set offload.pinMemory: false.",
    )
    STREAMING_FROM_DISK = (
        "StreamingFromDisk",
        ReasonKind.FALLBACK,
        "The staged weights are larger than the room for page cache, so the disk is read again and again.",
        "Raise resources.limits.memory, or keep more blocks on the device.",
    )
    CACHE_UNSUPPORTED = (
        "CacheUnsupported",
        ReasonKind.FALLBACK,
        "The cache cannot work on this model, so it is served without.",
        "Choose another cache.backend or supply the option named, or turn the cache off.",
    )
    VAE_TILING_UNSUPPORTED = (
        "VaeTilingUnsupported",
        ReasonKind.FALLBACK,
        "model.vaeTiling is set, and the pipeline has no VAE that can work in tiles.",
        "Remove model.vaeTiling.",
    )
    VAE_TILED = (
        "VaeTiled",
        ReasonKind.FALLBACK,
        "The largest request fits the memory budget only if the VAE works in tiles, which changes large "
        "images slightly.",
        "Raise accelerator.memoryBudget, lower serving.limits, or accept it with model.vaeTiling: true.",
    )
    DEFAULT_SIZE_REDUCED = (
        "DefaultSizeReduced",
        ReasonKind.FALLBACK,
        "The size and length that the model's publisher gives do not fit the device or the memory budget, so "
        "requests get the pipeline's own by default. fallbackPolicy: Fail does not apply.",
        "Set serving.defaults.size and frames, or give the worker more device memory.",
    )
    LORA_UNAVAILABLE = (
        "LoraUnavailable",
        ReasonKind.FALLBACK,
        "A LoRA of model.loras was absent or bad when the worker started. Requests that name it fail while "
        "it stays so.",
        "Put a good file in its place, which the next request uses, or correct its entry.",
    )
    LORA_KEYS_SKIPPED = (
        "LoraKeysSkipped",
        ReasonKind.FALLBACK,
        "Most of a LoRA fits the model and is applied. Its other keys are for layers that this model lacks.",
        "Use the LoRA's file for this version of the model, if there is one, or remove those keys.",
    )
    MEMORY_BUDGET_ABOVE_DEVICE = (
        "MemoryBudgetAboveDevice",
        ReasonKind.FALLBACK,
        "The device has less memory than accelerator.memoryBudget, so the worker plans for what is there. "
        "It still stays under the budget, so fallbackPolicy: Fail does not stop it.",
        "Lower accelerator.memoryBudget to the size in the message, or use a larger device.",
    )
    DEQUANTIZATION_UNFUSED = (
        "DequantizationUnfused",
        ReasonKind.FALLBACK,
        "The fused kernel for quantised weights failed its check here, so uncompiled steps are slower. "
        "The images are the same, so fallbackPolicy: Fail stops no worker.",
        "Remove the cause that the message names. Triton needs a C compiler and a writable cache folder.",
    )
    BFLOAT16_EMULATED = (
        "Bfloat16Emulated",
        ReasonKind.FALLBACK,
        "The GPU is older than Ampere, as a T4 or V100 is, so bfloat16 runs without fast attention or "
        "compilation. The dtype is still the one asked for, so fallbackPolicy: Fail stops no worker.",
        "Use model.dtype: float16 if the model works in it, or a newer GPU.",
    )
    COMPILE_SKIPPED = (
        "CompileSkipped",
        ReasonKind.FALLBACK,
        "The worker chose to compile, which did not work, so it serves uncompiled. The spec did not ask for "
        "compilation, so fallbackPolicy: Fail stops no worker.",
        "Remove the cause that the message names, or set compile: false.",
    )
    WARMUP_SKIPPED = (
        "WarmupSkipped",
        ReasonKind.FALLBACK,
        "The model loaded, but none of the worker's guesses at a request suited it. It is served untested, "
        "and requests may need extra_params.",
        "Give the arguments that the pipeline needs in serving.warmup.params, or a size in serving.defaults.",
    )
    FRESH_MODEL_RETRY = (
        "FreshModelRetry",
        ReasonKind.FALLBACK,
        "Starting from the host-weight plan failed, and a second start with the ordinary loader worked.",
        "The worker's log has the first failure in full. Please report it, with the model's name.",
    )

    NOT_IMPLEMENTED = (
        "NotImplemented",
        ReasonKind.FATAL,
        "The spec is valid, but this version of the worker cannot run one of its values.",
        "Remove the setting that the message names.",
    )
    RESTART_NEEDED = (
        "RestartNeeded",
        ReasonKind.FATAL,
        "A running worker's manifest has a change that it cannot take up, so it serves the earlier one.",
        "Restart the worker. Only model.loras, model.loraFolder, serving.defaults, serving.limits and a "
        "pool's members change live.",
    )
    CONFIG_UNREADABLE = (
        "ConfigUnreadable",
        ReasonKind.FATAL,
        "The worker cannot read the config that the operator gave it.",
        "Use a worker image that is as new as the operator.",
    )
    LIVE_CHANGE_FAILED = (
        "LiveChangeFailed",
        ReasonKind.FATAL,
        "A running worker could not take up a change to LoRAs, defaults or limits, and serves as before.",
        "Correct the change or undo it, since a worker that starts gets it too.",
    )
    WORKER_IMAGE_TOO_OLD = (
        "WorkerImageTooOld",
        ReasonKind.FATAL,
        "The workers are from a release that this operator does not support. Those that run go on serving, "
        "but videos may be lost, and the gateway may not reach or wake the model.",
        "Set image (or the chart's worker.image) to a worker image that is as new as the operator. If its "
        "tag stays the same, run `diffusionctl restart`.",
    )
    MODEL_NOT_FOUND = (
        "ModelNotFound",
        ReasonKind.FATAL,
        "There is no diffusers pipeline at model.uri, or no LoRA at a uri of model.loras.",
        "Point model.uri at the folder or repository that holds model_index.json or "
        "modular_model_index.json. For a LoRA, correct its uri or weightName.",
    )
    MODEL_ACCESS_DENIED = (
        "ModelAccessDenied",
        ReasonKind.FATAL,
        "The worker may not read the model.",
        "For the Hub, accept the model's terms and set model.tokenSecretRef. For a bucket, check "
        "model.credentialsSecretRef. For a volume, let the worker's user read the files.",
    )
    CHECKPOINT_CORRUPT = (
        "CheckpointCorrupt",
        ReasonKind.FATAL,
        "A file of the checkpoint is truncated or damaged.",
        "Copy or download that file again.",
    )
    PIPELINE_UNSUPPORTED = (
        "PipelineUnsupported",
        ReasonKind.FATAL,
        "The pipeline makes no images or video from what a request can carry, or it needs remote code, or a "
        "class or package that the worker image lacks.",
        "Use a stock diffusers pipeline that makes images or video, in a worker image that has its packages.",
    )
    INVALID_COMPONENT_OVERRIDE = (
        "InvalidComponentOverride",
        ReasonKind.FATAL,
        "A component, block path, pipeline class or scheduler in the spec does not fit the model.",
        "Correct the field that the message names.",
    )
    PLATFORM_UNKNOWN = (
        "PlatformUnknown",
        ReasonKind.FATAL,
        "accelerator.type is neither built in nor installed as a plug-in.",
        "Correct accelerator.type, or use a worker image that has the plug-in.",
    )
    ACCELERATOR_MISSING = (
        "AcceleratorMissing",
        ReasonKind.FATAL,
        "The worker sees no device of accelerator.type.",
        "Check the node's device plug-in, the pod's runtime class, and that the image's torch is built for "
        "this device. To try without one, use accelerator.type: emulated.",
    )
    DRIVER_TOO_OLD = (
        "DriverTooOld",
        ReasonKind.FATAL,
        "The node's driver is older than the image's torch needs.",
        "Upgrade the driver, or build the worker image with a torch for an older CUDA.",
    )
    DEVICE_UNSUPPORTED = (
        "DeviceUnsupported",
        ReasonKind.FATAL,
        "The image's torch has no kernels for this GPU.",
        "Use a worker image with the build of torch that the message names, or another GPU.",
    )
    FP8_UNSUPPORTED = (
        "Fp8Unsupported",
        ReasonKind.FATAL,
        "quantization is fp8-dynamic, but the device cannot multiply in fp8, or the DiT is not in bfloat16.",
        "Use quantization: fp8, which runs anywhere. Or use bfloat16 on an NVIDIA GPU of compute capability "
        "8.9 or later, such as an RTX 4090, L4 or H100.",
    )
    ATTENTION_BACKEND_UNSUPPORTED = (
        "AttentionBackendUnsupported",
        ReasonKind.FATAL,
        "attentionBackend cannot run on this platform, image or model.",
        "Choose one that the message lists, or remove attentionBackend.",
    )
    LORA_FAILED = (
        "LoraFailed",
        ReasonKind.FATAL,
        "A LoRA of model.loras does not load into this pipeline.",
        "Use an undamaged safetensors file of a LoRA that was trained for this model.",
    )
    INVALID_DEFAULT = (
        "InvalidDefault",
        ReasonKind.FATAL,
        "serving.defaults would make every request that relies on it fail, or serving.warmup.params names "
        "no argument of the pipeline.",
        "Change or remove the setting that the message names.",
    )
    DISK_FULL = (
        "DiskFull",
        ReasonKind.FATAL,
        "There is no room for the download.",
        "Set model.cacheClaimName to a PVC that is large enough, or make room on it.",
    )
    CACHE_NOT_WRITABLE = (
        "CacheNotWritable",
        ReasonKind.FATAL,
        "The model must be downloaded, and the worker may not write to the cache.",
        "Let the UID in the message write to the PVC in model.cacheClaimName. On a ReadWriteMany volume, "
        "such as NFS, Kubernetes usually does not apply fsGroup, so change the folder's owner or mode.",
    )
    LOAD_FAILED = (
        "LoadFailed",
        ReasonKind.FATAL,
        "The library could not build the pipeline or one of its components.",
        "Check that the checkpoint is whole and loads with plain diffusers.",
    )
    BACKEND_FAILED = (
        "BackendFailed",
        ReasonKind.FATAL,
        "The offload backend could not place the weights on the host and the device.",
        "The worker's log has the failure in full.",
    )
    WARMUP_FAILED = (
        "WarmupFailed",
        ReasonKind.FATAL,
        "The pipeline loaded, but its weights could not be moved in the warm-up, or the request that "
        "measures a memory budget failed.",
        "The worker's log has the failure in full. Check that the model runs with plain diffusers in this "
        "dtype, at the sizes in serving.limits.",
    )
    DEVICE_OUT_OF_MEMORY = (
        "DeviceOutOfMemory",
        ReasonKind.FATAL,
        "The device's memory ran out.",
        "Use offload.mode: auto, with serving.limits set to your largest request, or a smaller model.dtype.",
    )
    MEMORY_BUDGET_TOO_SMALL = (
        "MemoryBudgetTooSmall",
        ReasonKind.FATAL,
        "The weights that must be on the device and the largest request do not fit the memory budget.",
        "Raise accelerator.memoryBudget, lower serving.limits, or offload more.",
    )
    DEVICE_TOO_SMALL = (
        "DeviceTooSmall",
        ReasonKind.FATAL,
        "With offload.mode: auto, no placement leaves the device room for the largest request.",
        "Lower serving.limits or serving.defaults, set quantization, or use a larger device.",
    )
    PINNING_STUCK = (
        "PinningStuck",
        ReasonKind.FATAL,
        "The driver did not return from pinning host memory.",
        "Check the node's kernel log, or set offload.pinMemory: false.",
    )
    PARALLELISM_UNSUPPORTED = (
        "ParallelismUnsupported",
        ReasonKind.FATAL,
        "This model cannot be split as parallel asks.",
        "Use dataParallelSize with AllGather, which works on any model, or the size that the message names.",
    )
    COMPILE_FAILED = (
        "CompileFailed",
        ReasonKind.FATAL,
        "torch.compile failed on the model's blocks.",
        "Use an image with a C++ compiler and Python's headers, or set compile: false.",
    )
    HOST_OUT_OF_MEMORY = (
        "HostOutOfMemory",
        ReasonKind.FATAL,
        "The worker needs more host memory than it may use, or was killed for using more.",
        "Raise resources.limits.memory.",
    )
    ROLLED_BACK = (
        "RolledBack",
        ReasonKind.FATAL,
        "A change left no worker serving and its own workers failed, so the last pod template that was Ready "
        "runs again. The spec is as it was written.",
        "Any change to the spec but replicas tries again, and so does `diffusionctl restart`.",
    )
    NAME_CONFLICT = (
        "NameConflict",
        ReasonKind.FATAL,
        "An object of the same name exists and does not belong to this resource.",
        "Delete or rename one of the two.",
    )
    POOL_FULL = (
        "PoolFull",
        ReasonKind.FATAL,
        "A pool has as many members as it can hold, or their specs would not fit its ConfigMap.",
        "Use a second pool, or put long lists of LoRAs into model.loraFolder.",
    )
    MODEL_NAME_TAKEN = (
        "ModelNameTaken",
        ReasonKind.FATAL,
        "The name or an alias of a member is already that of another member of its pool.",
        "Remove the alias from serving.aliases of one of the two.",
    )
    INVALID_POD_TEMPLATE = (
        "InvalidPodTemplate",
        ReasonKind.FATAL,
        "podTemplate does not merge into a valid pod.",
        "Correct the field that the message names. The worker's container is named worker.",
    )
    PREFLIGHT_FAILED = (
        "PreflightFailed",
        ReasonKind.FATAL,
        "The Job that checks a change ended without a report.",
        "See the Job's log, or set rollout.preflight: false.",
    )
    CHILD_REJECTED = (
        "ChildRejected",
        ReasonKind.FATAL,
        "The API server refused an object that the operator built from the spec.",
        "Correct the field that the message names.",
    )

    STARTING = ("Starting", ReasonKind.TRANSIENT, "A worker is starting; the message gives its stage.")
    ROLLING_OUT = ("RollingOut", ReasonKind.TRANSIENT, "Pods are being created, replaced or removed.")
    APPLYING_LIVE_CHANGE = (
        "ApplyingLiveChange",
        ReasonKind.TRANSIENT,
        "Running workers are taking up a change to LoRAs, defaults or limits, with no restart.",
    )
    PREFLIGHT_RUNNING = (
        "PreflightRunning",
        ReasonKind.TRANSIENT,
        "A Job is checking the change before it is rolled out.",
    )
    POOL_NOT_FOUND = (
        "PoolNotFound",
        ReasonKind.TRANSIENT,
        "The pool that a member names does not exist.",
        "Create the DiffusionPool, or correct spec.pool.name.",
    )
    POOL_NOT_READY = (
        "PoolNotReady",
        ReasonKind.TRANSIENT,
        "A member waits for its pool, whose own status says what is wrong.",
        "Run kubectl describe diffusionpools.",
    )
    JOB_STORE_UNAVAILABLE = (
        "JobStoreUnavailable",
        ReasonKind.TRANSIENT,
        "A worker that is starting cannot use serving.jobStore.uri.",
        "Correct the URI or the credentials, and let the worker list, read, write and delete there.",
    )
    CLAIM_MISSING = (
        "ClaimMissing",
        ReasonKind.TRANSIENT,
        "A PersistentVolumeClaim that the spec names does not exist, or has no volume yet.",
        "Create the PVC in the resource's namespace, or correct its name or storage class.",
    )
    MOUNT_FAILED = (
        "MountFailed",
        ReasonKind.TRANSIENT,
        "A volume cannot be attached or mounted.",
        "Create what the message names. A PVC that pods on several nodes share needs ReadOnlyMany or "
        "ReadWriteMany.",
    )
    SANDBOX_FAILED = (
        "SandboxFailed",
        ReasonKind.TRANSIENT,
        "The node cannot create the pod's sandbox, so no container starts.",
        "Check that the node has the handler of the pod's runtime class, that its network plug-in works, and "
        "that resources.limits.memory is not tiny.",
    )
    UNSCHEDULABLE = (
        "Unschedulable",
        ReasonKind.TRANSIENT,
        "No node can take a worker.",
        "Add a node with free devices, or lower replicas or resources.",
    )
    IMAGE_PULL_FAILED = (
        "ImagePullFailed",
        ReasonKind.TRANSIENT,
        "The worker image cannot be pulled.",
        "Check image (or the chart's worker.image) and imagePullSecrets.",
    )
    CONTAINER_CONFIG_ERROR = (
        "ContainerConfigError",
        ReasonKind.TRANSIENT,
        "The kubelet cannot create the container, most often for want of a Secret.",
        "Create or correct what the message names.",
    )
    REPLICA_FAILURE = (
        "ReplicaFailure",
        ReasonKind.TRANSIENT,
        "A quota or an admission policy rejects the pods.",
        "Change the quota, the policy or the spec as the message asks.",
    )
    DOWNLOAD_FAILED = (
        "DownloadFailed",
        ReasonKind.TRANSIENT,
        "The model could not be fetched from the Hub or its bucket.",
        "Check that pods can reach it, and HF_ENDPOINT, AWS_ENDPOINT_URL or the proxy variables where they "
        "are set.",
    )
    RATE_LIMITED = (
        "RateLimited",
        ReasonKind.TRANSIENT,
        "The Hub or the bucket is refusing downloads for now.",
        "Set model.tokenSecretRef for a higher allowance, and model.cacheClaimName to download once.",
    )
    ENGINE_STUCK = (
        "EngineStuck",
        ReasonKind.TRANSIENT,
        "A generation made no progress, so the worker restarts.",
        "If one step can take this long, raise serving.stallTimeoutSeconds. Otherwise check the device.",
    )
    CHECKPOINT_CHANGED = (
        "CheckpointChanged",
        ReasonKind.TRANSIENT,
        "A checkpoint file changed while the worker relied on it. A lone worker restarts, and a pool loads "
        "the member again.",
        "Put new weights in a new folder and change model.uri.",
    )
    DEVICE_LOST = (
        "DeviceLost",
        ReasonKind.TRANSIENT,
        "The device stopped working, so the worker restarts.",
        "If it recurs, check the node's kernel log for device errors.",
    )
    RANK_DIED = (
        "RankDied",
        ReasonKind.TRANSIENT,
        "A process that runs the model ended without a word, so the worker restarts.",
        "See the log of the pod's previous container.",
    )
    RANK_OUT_OF_STEP = (
        "RankOutOfStep",
        ReasonKind.TRANSIENT,
        "One rank failed within a step that it shares with others. They cannot be called back, so the worker "
        "restarts.",
        "If memory ran out, lower serving.limits, or set offload.mode: auto so that requests that do not fit "
        "are refused. Otherwise see the log of the pod's previous container.",
    )
    WORKER_CRASHED = (
        "WorkerCrashed",
        ReasonKind.TRANSIENT,
        "A container ended without a report.",
        "See the log of the pod's previous container.",
    )
    REPORT_UNAVAILABLE = (
        "ReportUnavailable",
        ReasonKind.TRANSIENT,
        "A worker's report could not be read, so it is not known whether it fell back.",
        "Let the operator reach the pods on port 8000.",
    )
    KEY_CHECKER_NOT_READY = (
        "KeyCheckerNotReady",
        ReasonKind.TRANSIENT,
        "No worker runs and no job server is ready, so the gateway cannot check API keys.",
        "Run kubectl describe pods -l app.kubernetes.io/name=diffusion-job-server.",
    )
    JOB_SERVER_NOT_READY = (
        "JobServerNotReady",
        ReasonKind.TRANSIENT,
        "The pod that keeps the model's video jobs is not ready, so no job can be made or read.",
        "Run kubectl describe pods,pvc -l app.kubernetes.io/managed-by=diffusion-operator.",
    )
    NO_WORKER_READY = ("NoWorkerReady", ReasonKind.TRANSIENT, "No worker serves.")

    WAITING_FOR_WEIGHTS = (
        "WaitingForWeights",
        ReasonKind.ADVICE,
        "In recent requests, compute waited for weights for a large share of the time.",
        "Pin the weights, keep more blocks resident, or raise serving.maxConcurrentRequests. The worker's "
        "own hint names the setting and the gain.",
    )
    LINK_SLOW = (
        "LinkSlow",
        ReasonKind.ADVICE,
        "Compute waits for weights, and the link to the device runs far below its earlier rate.",
        "Pin the weights, and keep other pods from using the same PCIe link or the host's memory.",
    )

    ROLLED_OUT = ("RolledOut", ReasonKind.STATE, "Every wanted worker is ready on this generation.")
    SERVING = ("Serving", ReasonKind.STATE, "At least one worker serves.")
    SCALED_TO_ZERO = ("ScaledToZero", ReasonKind.STATE, "replicas is 0.")
    IDLE = ("Idle", ReasonKind.STATE, "No worker runs, because the model is not in use.")
    YIELDED = ("Yielded", ReasonKind.STATE, "An idle worker was removed, for a model that needed its device.")
    DEVICE_FREED = ("DeviceFreed", ReasonKind.STATE, "Another model's idle worker was removed for this one.")
    AS_REQUESTED = ("AsRequested", ReasonKind.STATE, "No worker fell back.")
    NOT_STALLED = ("NotStalled", ReasonKind.STATE, "Nothing is known to need a person.")


_BY_CODE = {reason.value: reason for reason in Reason}


def is_transient(code: str) -> bool:
    """Whether this failure may go away by itself. An unknown code, from a newer worker, counts as such."""
    return code not in _BY_CODE or _BY_CODE[code].kind is ReasonKind.TRANSIENT


class Failure(Exception):
    """An error with a reason code, a message, and optionally the pipeline component that it concerns."""

    def __init__(self, reason: Reason, message: str, component: str | None = None) -> None:
        super().__init__(reason, message, component)
        self.reason, self.message, self.component = reason, message, component

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


def describe(error: BaseException) -> str:
    """Format any exception as one line, for use in a message."""
    return " ".join(f"{type(error).__name__}: {error}".split())
