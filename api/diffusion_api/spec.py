"""The spec of a DiffusionDeployment. The CRD and the reference page are generated from it."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from diffusion_api import uri
from diffusion_api.fields import LABEL, QUALIFIED, SUBDOMAIN, ObjectName, Quantity, Section
from diffusion_api.rank_layout import RankLayout

Selector = Literal["dit", "text_encoder"]
Role = Literal["dit", "text_encoder", "image_encoder", "vae", "other"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
BlockPath = Annotated[str, Field(max_length=253, pattern="^[A-Za-z0-9_]+([.][A-Za-z0-9_]+)*$")]

# The built-in accelerator types, each with the resource that its device plug-in advertises.
ACCELERATORS: dict[str, str | None] = {
    "cuda": "nvidia.com/gpu",
    "rocm": "amd.com/gpu",
    "xpu": "gpu.intel.com/i915",
    "npu": "huawei.com/Ascend910",
    "musa": "mthreads.com/gpu",
    "cpu": None,
    "emulated": None,
}


class LocalObjectRef(Section):
    """A reference to a Secret by name."""

    name: ObjectName = Field(description="Name of a Secret in the resource's namespace.")


class SecretKeyRef(Section):
    """A reference to one key of a Secret."""

    name: ObjectName = Field(description="Name of a Secret in the resource's namespace.")
    key: str = Field(
        "token", max_length=253, pattern="^[-._A-Za-z0-9]+$", description="The key within the Secret."
    )


# A relative path, none of whose parts is empty or only dots. So it cannot leave its folder.
_NAME_CHARACTER, _NOT_A_DOT = r"[^/\\\x00-\x1f\x7f]", r"[^./\\\x00-\x1f\x7f]"
_PATH_PART = f"[.]*{_NOT_A_DOT}{_NAME_CHARACTER}*"
WeightName = Annotated[str, Field(max_length=253, pattern=f"^({_PATH_PART}/)*{_PATH_PART}$")]
LoraFileName = Annotated[
    str, Field(max_length=253, pattern=f"^({_PATH_PART}/)*{_NAME_CHARACTER}+[.]safetensors$")
]
ClassName = Annotated[str, Field(max_length=127, pattern="^[A-Z][A-Za-z0-9_]*$")]
ComponentName = Annotated[str, Field(max_length=63, pattern="^[A-Za-z0-9_]+$")]


class ComponentOverride(Section):
    """An entry of `spec.model.components`: overrides for one component of the pipeline."""

    uri: str | None = Field(
        None,
        max_length=1024,
        description="Where this component comes from, in the forms of model.uri: a model's folder, or one "
        "safetensors or GGUF file. The base's own weights for it are not downloaded.",
    )
    weight_name: WeightName | None = Field(
        None, description="The file or subfolder under uri, where there are several."
    )
    role: Role | None = Field(None, description="What the component is, where discovery gets it wrong.")
    blocks: list[BlockPath] | None = Field(
        None,
        min_length=1,
        max_length=32,
        description="Dotted paths of the module lists whose members are streamed, such as "
        "transformer_blocks. A path to a single module makes that module one block.",
    )
    on_demand: bool = Field(
        False,
        description="Keep the component on the host, and put all of it on the device only while it runs.",
    )
    dtype: Dtype | None = Field(None, description="This component's dtype, in place of model.dtype.")


class Lora(Section):
    """An entry of `spec.model.loras`: a LoRA that requests may select."""

    name: str = Field(
        max_length=63, pattern="^[A-Za-z0-9][-A-Za-z0-9_]*$", description="What a request calls it."
    )
    uri: str = Field(
        max_length=1024,
        description="Where it is, in the forms of model.uri: a repository, a folder or a .safetensors file.",
    )
    weight_name: LoraFileName | None = Field(
        None, description="The file, where the repository or folder has several. It may be in a subfolder."
    )
    default: bool = Field(False, description="Apply it to requests that name no LoRA.")
    scale: float = Field(1.0, ge=-100, le=100, description="Its strength, unless a request gives one.")
    component: ComponentName | None = Field(
        None, description="The one DiT that the file is for, such as transformer_2, whatever its keys say."
    )


class Scheduler(Section):
    """`spec.model.scheduler`: replaces or tunes the pipeline's scheduler."""

    class_name: ClassName | None = Field(
        None, description="A scheduler class of diffusers. Absent: the pipeline's own."
    )
    config: dict[str, Any] = Field(
        {},
        max_length=64,
        json_schema_extra={"x-kubernetes-preserve-unknown-fields": True},
        description="Settings of that class. The others come from the pipeline's own scheduler.",
    )


def is_modular_class(name: object) -> bool:
    """Whether this is the name of one of diffusers' modular pipelines."""
    return isinstance(name, str) and name.endswith("ModularPipeline")


class Model(Section):
    """`spec.model`: where the pipeline is, and how to load it."""

    uri: str = Field(
        max_length=1024,
        description="Where the diffusers pipeline is: hf://owner/name[@revision], pvc://claim/path, "
        "s3://bucket/prefix (or gs:// or az://, both untested), or file:///path within the worker's "
        "container.",
    )
    weight_name: WeightName | None = Field(
        None, description="The checkpoint file under uri, for a model in one file. It needs configUri."
    )
    config_uri: str | None = Field(
        None,
        max_length=1024,
        description="For a model in one file: a diffusers pipeline of the same kind, which gives the configs "
        "and tokenizers. Its weights are not downloaded.",
    )
    pipeline_class: ClassName | None = Field(
        None, description="A pipeline class of diffusers, in place of the one in model_index.json."
    )
    workflows: list[ComponentName] = Field(
        [],
        max_length=64,
        description="For a modular pipeline: which of its workflows to offer, and which of its opt-in flags, "
        "such as use_pe. Only their components are loaded. Absent: all that it has components for.",
    )
    disable_safety_checker: bool = Field(
        False,
        description="Serve PAN2 or Cosmos 3 without its safety checker, which needs a package that "
        "the worker's image lacks. Check that the model's licence allows it.",
    )
    scheduler: Scheduler | None = Field(None, description="Another scheduler, or other settings for it.")
    dtype: Dtype = Field(
        "auto",
        description="The dtype that DiTs and encoders run in; auto is each one's own in the checkpoint. "
        "VAEs keep their own.",
    )
    variant: str | None = Field(
        None,
        max_length=63,
        pattern="^[A-Za-z0-9_]+$",
        description="Which weight files to read, such as fp16. Components without it use their plain files.",
    )
    vae_tiling: bool = Field(
        False,
        description="Have the VAE work on one image and one tile at a time. This takes far less device "
        "memory, and changes large images slightly.",
    )
    token_secret_ref: SecretKeyRef | None = Field(None, description="A Hub token, for hf:// models.")
    credentials_secret_ref: LocalObjectRef | None = Field(
        None,
        description="A Secret whose keys become the worker's variables, such as AWS_ACCESS_KEY_ID, for "
        "models in a bucket. Absent: the pod's own identity.",
    )
    cache_claim_name: ObjectName | None = Field(
        None,
        description="A PersistentVolumeClaim that keeps downloads, measurements and compiled graphs.",
    )
    cache_max_size: Quantity | None = Field(
        None,
        description="Above this size, old downloads that no pod uses are removed from the cache. Files that "
        "no worker fetched are never removed.",
    )
    loras: list[Lora] = Field(
        [], max_length=256, description="LoRAs that a request may pick. Only those in use are on the device."
    )
    lora_folder: str | None = Field(
        None,
        max_length=1024,
        description="A folder, in the forms of model.uri. Each .safetensors file in it is a LoRA under its "
        "file's name, even one that is added later.",
    )
    components: dict[str, ComponentOverride] = Field(
        {},
        max_length=32,
        description="Overrides of source, discovery and dtype, by name in the model's index. A new name adds "
        "a component.",
    )

    @property
    def asks_for_modular(self) -> bool:
        """Whether the spec alone shows that the pipeline is modular. Its index may then name repositories."""
        return bool(self.workflows) or is_modular_class(self.pipeline_class)

    @property
    def uris(self) -> list[str]:
        """Every URI that a worker reads from. The first is model.uri."""
        return [*self.fixed_uris, *filter(None, [self.lora_folder])]

    @property
    def fixed_uris(self) -> list[str]:
        """Those that all workers read at one commit. The folder of LoRAs follows its branch instead."""
        others = [self.config_uri, *(component.uri for component in self.components.values())]
        return [self.uri, *(lora.uri for lora in self.loras), *sorted(filter(None, others))]


class Accelerator(Section):
    """`spec.accelerator`: the device that each rank runs on."""

    type: str = Field(
        "cuda",
        max_length=63,
        pattern=f"^{LABEL}$",
        description=f"One of {', '.join(ACCELERATORS)}, or a plug-in's name. emulated runs the offload "
        "engine on the CPU.",
    )
    resource_name: str | None = Field(
        None,
        max_length=253,
        pattern=f"^{SUBDOMAIN}/{QUALIFIED}$",
        description="The resource to request for each rank, and the taint to tolerate. By default the "
        "type's usual one (nvidia.com/gpu for cuda), and none for cpu, emulated and plug-ins.",
    )
    link_rate: Quantity | None = Field(
        None, description="For emulated only: bytes a second from host to device. Absent or 0: no limit."
    )
    device_memory: Quantity | None = Field(
        None, description="For emulated only: the size of the device's memory. Absent or 0: no limit."
    )
    memory_budget: Quantity | None = Field(
        None,
        description="The device memory that each rank stays under, its context included. The worker measures "
        "its largest request, and keeps as many DiT blocks resident as the rest holds. Sizes that "
        "serving.limits leaves unset are then limited to one default request.",
    )

    @property
    def resource(self) -> str | None:
        """The Kubernetes resource to request for each rank, if any."""
        return self.resource_name or ACCELERATORS.get(self.type)


class ComponentLayerOptions(Section):
    """How the blocks of one kind of component are streamed to the device."""

    weight_transfer: Literal["rank-local", "allgather"] = Field(
        "rank-local",
        description="rank-local: each rank copies whole blocks. allgather: each rank copies a share, and "
        "gathers the rest from the other data- and context-parallel ranks.",
    )
    resident_layers: int = Field(
        0,
        ge=0,
        le=100_000,
        description="Blocks of each DiT that stay on the device. The worker chooses which.",
    )


class LayerOptions(Section):
    """`spec.offload.layerOptions`: streaming options for the DiTs and for the text encoders."""

    model_config = ConfigDict(alias_generator=None)  # These keys are component names.

    dit: ComponentLayerOptions | None = Field(None, description="Options for the DiTs.")
    text_encoder: ComponentLayerOptions | None = Field(None, description="Options for the text encoders.")

    def given(self) -> dict[Selector, ComponentLayerOptions]:
        """The options that are set, by component."""
        both: dict[Selector, ComponentLayerOptions | None] = {
            "dit": self.dit,
            "text_encoder": self.text_encoder,
        }
        return {name: options for name, options in both.items() if options}


class Offload(Section):
    """`spec.offload`: which weights stay in host memory, and how they reach the device."""

    mode: Literal["auto", "module", "layer"] = Field(
        description="auto: each worker takes the fastest placement that fits its device. module: whole "
        "components move to the device one at a time. "
        "layer: their blocks are streamed."
    )
    components: list[Selector] | None = Field(
        None,
        min_length=1,
        max_length=8,
        description="What to offload. dit covers transformers and UNets. It is required, except that auto "
        "may offload both if this is absent.",
    )
    layer_options: LayerOptions = Field(
        LayerOptions(),
        description="Options per component, in layer mode. mode: auto takes only weightTransfer: allgather.",
    )
    pin_memory: bool | None = Field(
        None,
        description="true keeps the weights in pinned host memory, the fastest source. false streams them "
        "from the checkpoint's mapping through small staging buffers. Absent: legacyOffload.pinCpuMemory.",
    )
    compression: Literal["auto", "lossless", "none"] = Field(
        "auto",
        description="Whether offloaded bfloat16 weights are compressed, to about 0.71 of their size and with "
        "every bit kept. auto: where the worker finds that faster. lossless: always, or else a fallback is "
        "reported. none: never.",
    )


class LegacyOffload(Section):
    """`spec.legacyOffload`: vLLM-Omni's older offload flags, accepted to ease migration."""

    enable_cpu_offload: bool = Field(False, description="Ask for model_level.")
    enable_layerwise_offload: bool = Field(False, description="Ask for layer_wise; beats enableCpuOffload.")
    enable_distributed_layerwise_offload: bool = Field(
        False, description="Ask for distributed_layer_wise; beats both other flags."
    )
    dlo_use_allgather: bool = Field(True, description="Under distributed_layer_wise, use AllGather.")
    dlo_resident_layers: int = Field(
        0, ge=0, le=100_000, description="Under distributed_layer_wise, DiT blocks that stay on the device."
    )
    dlo_host_registration_limit_gib: float = Field(
        0,
        ge=0,
        le=1_000_000,
        description="Under distributed_layer_wise, the most GiB of weights to pin. 0: no cap.",
    )
    host_weight_runtime_mode: Literal["disabled", "preferred", "required"] = Field(
        "disabled",
        description="As hostStore.policy, which wins. The store itself is hostStore.claimName.",
    )
    pin_cpu_memory: bool = Field(True, description="As offload.pinMemory, which wins.")


class HostStore(Section):
    """`spec.hostStore`: a PVC in which the pods of one node share a copy of the offloaded weights."""

    claim_name: ObjectName = Field(
        description="A PersistentVolumeClaim that the pods of one node share. Only on tmpfs can it be pinned."
    )
    policy: Literal["Preferred", "Required"] | None = Field(
        None,
        description="With no usable store, Preferred serves from a private copy and Required exits. Absent: "
        "Preferred, unless legacyOffload.hostWeightRuntimeMode is required.",
    )
    max_size: Quantity | None = Field(
        None,
        description="The most that all entries may take. Those that no worker uses are evicted, oldest "
        "first. Absent: nine tenths of the volume.",
    )


class Parallel(Section):
    """`spec.parallel`: how many ranks a pod has, and how they divide the work."""

    data_parallel_size: int = Field(
        1,
        ge=1,
        le=64,
        description="Rank groups in a pod. Each takes its own requests, and has tensorParallelSize times "
        "contextParallelSize ranks.",
    )
    tensor_parallel_size: int = Field(
        1,
        ge=1,
        le=64,
        description="The ranks of a rank group that split each layer of a DiT, by the model's own plan.",
    )
    context_parallel_size: int = Field(
        1,
        ge=1,
        le=64,
        description="The ranks of a rank group that split a request's tokens, by the model's own plan. They "
        "share one host copy of the weights.",
    )
    use_hsdp: bool = Field(
        False, description="Shard the DiTs' blocks over the data- and context-parallel ranks with FSDP2."
    )

    @property
    def layout(self) -> RankLayout:
        return RankLayout(self.data_parallel_size, self.tensor_parallel_size, self.context_parallel_size)

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    @property
    def sharded(self) -> bool:
        return self.use_hsdp and self.layout.weight_group_size > 1

    @property
    def shared_bytes(self) -> int:
        """The size of /dev/shm for a pod with several ranks. It counts against the pod's memory limit."""
        return self.ranks * 2**29 if self.ranks > 1 else 0


class CacheOptions(Section):
    """`spec.cache.options`: the settings of the cache backend."""

    threshold: float | None = Field(
        None,
        ge=0,
        le=1000,
        description="The change below which blocks are skipped: higher is faster and less faithful. Absent: "
        "0.05 for first_block, 0.06 for mag_cache and 0.08 for cache_dit.",
    )
    mag_ratios: list[Annotated[float, Field(ge=0, le=1000)]] | None = Field(
        None,
        min_length=1,
        max_length=1000,
        description="For mag_cache: the model's magnitude ratios, stretched to each request's steps. Only "
        "FLUX.1 has built-in ones.",
    )
    retention_ratio: float | None = Field(
        None, ge=0, le=1, description="For mag_cache: the share of first steps that run whole. Absent: 0.2."
    )
    max_skip_steps: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="For mag_cache and cache_dit: the most steps in a row to skip. Absent: 3 for mag_cache, "
        "and no limit for cache_dit.",
    )
    warmup_steps: int | None = Field(
        None, ge=2, le=10_000, description="For cache_dit: the first steps, which run whole. Absent: 8."
    )
    compute_blocks: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="For cache_dit: the first blocks, which always run. Absent: 8, or half of a list of "
        "blocks if that is fewer.",
    )


class Cache(Section):
    """`spec.cache`: the caches that skip DiT blocks or reuse prompt embeddings."""

    backend: Literal["none", "first_block", "mag_cache", "cache_dit"] = Field(
        "none", description="The cache backend, which skips DiT blocks on some steps."
    )
    options: CacheOptions = Field(CacheOptions(), description="The cache backend's settings.")
    prompt_embeddings: bool = Field(
        False, description="Reuse the embeddings of repeated prompts, from 128 MiB of host memory a rank."
    )


class Defaults(Section):
    """`spec.serving.defaults`: values for requests that leave them out."""

    steps: int | None = Field(None, ge=1, le=10_000, description="num_inference_steps.")
    guidance: float | None = Field(
        None, ge=0, le=1000, description="guidance_scale, or true_cfg_scale for Qwen-Image."
    )
    size: str | None = Field(
        None, max_length=11, pattern="^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$", description="WIDTHxHEIGHT."
    )
    frames: int | None = Field(None, ge=1, le=10_000, description="num_frames, for video.")
    fps: int | None = Field(
        None, ge=1, le=240, description="Frames a second, for video. Absent: the model's own rate."
    )


class Limits(Section):
    """`spec.serving.limits`: the largest request that a worker accepts."""

    max_pixels: int = Field(
        2048 * 2048, ge=1, le=2**30, description="Width times height of an image or a frame."
    )
    max_frames: int = Field(257, ge=1, le=10_000, description="Frames of a video.")
    max_steps: int = Field(
        200,
        ge=1,
        le=10_000,
        description="Denoising steps. While this is 200, a pipeline's own default may be higher.",
    )
    max_images: int = Field(10, ge=1, le=64, description="n: images for one request.")
    max_loras: int = Field(
        8, ge=1, le=256, description="LoRAs that one request names. Device memory is planned for the largest."
    )
    max_body_bytes: int = Field(32 * 2**20, ge=1024, le=2**30, description="A request's body.")
    max_upload_pixels: int = Field(
        65_000_000,  # A 64-megapixel phone's photo has up to 64.5 million.
        ge=1,
        le=2**26,
        description="Width times height of an uploaded image, before it is scaled down.",
    )
    max_references: int = Field(
        16, ge=1, le=16, description="Reference images of one request, for a model that combines several."
    )
    max_reference_pixels: int | None = Field(
        None,
        ge=4096,
        le=2**30,
        description="Pixels of those images together. More are scaled down. Absent: four times maxPixels.",
    )
    max_prompt_tokens: int = Field(
        8192,
        ge=1024,
        le=2**20,
        description="Tokens of one text that reach a text encoder. Most pipelines cut a prompt far sooner.",
    )


class Warmup(Section):
    """`spec.serving.warmup`: the trial run that a worker makes before it is ready."""

    params: dict[str, Any] = Field(
        {},
        max_length=64,
        json_schema_extra={"x-kubernetes-preserve-unknown-fields": True},
        description="Arguments of the pipeline that the warm-up cannot guess, such as a prompt in a required "
        "format. They do not apply to requests.",
    )


class JobStore(Section):
    """`spec.serving.jobStore`: where video jobs and their results are kept, and for how long."""

    uri: str | None = Field(
        None,
        max_length=1024,
        description="pvc://claim/path or s3://bucket/prefix, which all workers share. Absent: the "
        "volume of the resource's job server.",
    )
    credentials_secret_ref: LocalObjectRef | None = Field(
        None,
        description="A Secret whose keys become the worker's variables, such as AWS_ACCESS_KEY_ID, for an "
        "s3:// uri. Absent: model.credentialsSecretRef, or else the pod's own identity.",
    )
    ttl_seconds: int = Field(
        86_400, ge=1, le=31_536_000, description="How long a job and its video are kept once it has ended."
    )
    max_size: Quantity = Field(
        "10Gi",
        description="New jobs are refused while the store holds this much. It sizes the job server's PVC.",
    )
    lease_seconds: int = Field(
        60,
        ge=3,
        le=3600,
        description="After this long without a sign of life, a worker's jobs go to others.",
    )


class PodServing(Section):
    """The settings of the HTTP API that belong to a pod. A pool's members share them."""

    job_store: JobStore = Field(JobStore(), description="Where video jobs are kept, and for how long.")
    max_concurrent_requests: int = Field(
        1,
        ge=1,
        le=16,
        description="Requests that run on one rank group at a time. They share each copy of a streamed "
        "block, which raises throughput where PCIe is the bottleneck.",
    )
    queue_size: int = Field(16, ge=0, le=4096, description="Requests that may wait. Further ones get 429.")
    job_timeout_seconds: int | None = Field(
        None,
        ge=1,
        le=604_800,
        description="A video job fails once it has run for this long. Absent: it fails only if it makes no "
        "progress for requestTimeoutSeconds.",
    )
    request_timeout_seconds: int = Field(
        1800,
        ge=1,
        le=86_400,
        description="A request's deadline, its time in the queue included. A video job fails if it makes no "
        "progress for this long.",
    )
    stall_timeout_seconds: int = Field(
        600,
        ge=1,
        le=86_400,
        description="The worker restarts when one step, or one part of the decoding, takes this long.",
    )
    api_key_secret_ref: SecretKeyRef | None = Field(
        None,
        description="API keys, one on each line. A request to /v1 must send one as its bearer token.",
    )


class Serving(PodServing):
    """`spec.serving`: the settings of the worker's HTTP API."""

    defaults: Defaults = Field(
        Defaults(),
        description="Values for requests that send none. Absent: the model's or the pipeline's own.",
    )
    limits: Limits = Field(Limits(), description="Requests past these are refused before any device work.")
    warmup: Warmup = Field(Warmup(), description="The trial run that a worker makes before it is ready.")
    aliases: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        [], max_length=64, description="Further names that a request may give as its model, such as dall-e-3."
    )
    strict_fields: bool = Field(
        False,
        description="Refuse a request with a value that the model would ignore. Otherwise it is served, and "
        "a Warning header names the field.",
    )


class Rollout(Section):
    """`spec.rollout`: how the operator starts and replaces workers."""

    max_surge: int = Field(
        0, ge=0, le=10_000, description="Pods above replicas during a rollout. Each needs spare devices."
    )
    max_unavailable: int = Field(1, ge=0, le=10_000, description="Pods that may be missing during a rollout.")
    drain_seconds: int = Field(
        10,
        ge=0,
        le=3600,
        description="How long an ending pod takes new requests, while Services and proxies stop sending "
        "them. It then finishes those that it has.",
    )
    preflight: bool = Field(
        True,
        description="Check a change in a Job without a GPU before any serving worker is replaced, and "
        "resolve each hf:// URI to one commit.",
    )
    startup_timeout_seconds: int = Field(
        1800,
        ge=1,
        le=86_400,
        description="How long a worker may take to be scheduled, fetch, load and warm up before the resource "
        "is Stalled.",
    )
    auto_rollback: bool = Field(
        True,
        description="If a change leaves no worker serving and the new ones fail, return to the last pod "
        "template that was Ready. The spec stays as written.",
    )
    rollback_after_seconds: int = Field(
        600,
        ge=1,
        le=86_400,
        description="How long new workers may wait for a node, a volume or their image before the change "
        "counts as failed and the resource is Stalled. Allow for the time that a node autoscaler needs.",
    )


class ResourceAmounts(Section):
    """Amounts of CPU, memory and disk, as in a container's requests or limits."""

    cpu: Quantity | None = Field(None, description="Cores.")
    memory: Quantity | None = Field(None, description="Host memory, which holds the offloaded weights.")
    ephemeral_storage: Quantity | None = Field(
        None, alias="ephemeral-storage", description="Node disk, which holds downloads without a cache PVC."
    )


class PodResources(Section):
    """The worker container's requests and limits, apart from devices."""

    requests: ResourceAmounts = Field(ResourceAmounts(), description="What the scheduler reserves.")
    limits: ResourceAmounts = Field(ResourceAmounts(), description="What the worker may not exceed.")


class Resources(PodResources):
    """`spec.resources`: the requests and limits, and whether the preflight fills them in."""

    auto: bool | None = Field(
        None,
        description="Request the memory and disk that the preflight plans, where nothing else sets them. "
        "Absent: true with any offload, and otherwise false.",
    )

    def amounts(self) -> dict[str, dict[str, int | str]]:
        """The requests and limits that are set, as in a container."""
        return self.model_dump(exclude={"auto"}, exclude_none=True)


class Gateway(Section):
    """`spec.gateway`: how the gateway treats this resource."""

    expose: bool = Field(
        False, description="Let the gateway's clients reach this resource, as the model NAMESPACE/NAME."
    )
    queue_size: int = Field(
        256, ge=1, le=4096, description="Requests that may wait at each gateway. Further ones get 429."
    )


class Autoscaling(Section):
    """`spec.autoscaling`: the bounds within which the operator chooses the number of workers."""

    min_replicas: int = Field(
        1,
        ge=0,
        le=10_000,
        description="The fewest workers. With 0, a request to the gateway wakes the model.",
    )
    max_replicas: int | None = Field(
        None, ge=1, le=10_000, description="The most workers. Absent: minReplicas, and at least 1."
    )
    target_concurrency: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="Running and waiting requests for each worker. Absent: as many as a worker runs at once.",
    )
    idle_seconds: int = Field(
        600, ge=1, le=604_800, description="A worker is removed once it has not been needed for this long."
    )

    @property
    def most(self) -> int:
        return self.max_replicas or max(1, self.min_replicas)


class PoolRef(Section):
    """`spec.pool`: the pool of which this resource is a member."""

    name: str = Field(
        max_length=63, pattern=f"^{LABEL}$", description="A DiffusionPool in the resource's namespace."
    )


class WorkerSpec(Section):
    """The part of the spec that a worker reads. `Spec` adds the fields that only the operator needs."""

    model: Model = Field(description="The pipeline to serve.")
    accelerator: Accelerator = Field(Accelerator(), description="The device that each rank runs on.")
    offload: Offload | None = Field(None, description="What to keep in host memory. Absent: no offload.")
    legacy_offload: LegacyOffload = Field(
        LegacyOffload(), description="vLLM-Omni's older offload flags. They select the DiT alone."
    )
    host_store: HostStore | None = Field(
        None, description="One host copy of the offloaded weights for all pods of a node."
    )
    parallel: Parallel = Field(
        Parallel(), description="Ranks in a pod: data times tensor times context, one device each."
    )
    cache: Cache = Field(Cache(), description="Caches.")
    quantization: Literal["none", "int8", "fp8", "fp8-dynamic"] = Field(
        "none",
        description="Quantises the linear layers in the DiTs' blocks, while loading. int8 and fp8 only "
        "store the weights so. fp8-dynamic also multiplies in fp8, which needs bfloat16 and an NVIDIA GPU of "
        "compute capability 8.9 or later.",
    )
    compile: bool | None = Field(
        None,
        description="Compile the DiTs' blocks with torch.compile before the worker is ready. Absent: with "
        "offload.mode: auto or in a pool, a CUDA worker compiles if its steps wait for compute.",
    )
    fallback_policy: Literal["Allow", "Fail"] = Field(
        "Allow", description="Fail: a worker that would fall back exits with the reason instead."
    )
    attention_backend: str | None = Field(
        None,
        max_length=63,
        pattern="^[a-z0-9_]+$",
        description="The DiTs' attention backend, by its name in diffusers, such as native or _native_cudnn. "
        "The worker checks it against its platform.",
    )
    serving: Serving = Field(Serving(), description="The HTTP API's defaults and limits.")

    @property
    def chooses_offload(self) -> bool:
        """Whether each worker chooses its own placement."""
        return self.offload is not None and self.offload.mode == "auto"

    @property
    def measures_memory(self) -> bool:
        """Whether a worker measures its largest request, and fills the rest of its device."""
        return self.chooses_offload or self.accelerator.memory_budget is not None

    @property
    def caches_its_start(self) -> bool:
        """Whether a worker keeps measurements or compiled graphs in the cache, for later starts."""
        return self.measures_memory or bool(self.compile)

    @property
    def capacity(self) -> int:
        """The requests that one worker runs at a time."""
        return self.parallel.data_parallel_size * self.serving.max_concurrent_requests


class Spec(WorkerSpec):
    """What to serve, and how."""

    pool: PoolRef | None = Field(
        None,
        description="Serve the model from the pods of a DiffusionPool, beside its other members. The pool "
        "then sets everything that belongs to a pod.",
    )
    replicas: int = Field(1, ge=0, le=10_000, description="Worker pods, unless autoscaling is set.")
    autoscaling: Autoscaling | None = Field(
        None, description="Have the operator choose the number of workers from the requests."
    )
    gateway: Gateway = Field(Gateway(), description="Access through the gateway.")
    rollout: Rollout = Field(Rollout(), description="How workers are started and replaced.")
    image: str | None = Field(
        None,
        max_length=512,
        pattern="^[!-~]+$",
        description="The worker image. Absent: the operator's default.",
    )
    image_pull_secrets: list[LocalObjectRef] = Field(
        [], max_length=16, description="Secrets for pulling the worker image."
    )
    resources: Resources = Field(
        Resources(),
        description="The worker's host resources. Devices are added from accelerator and parallel.",
    )
    pod_template: dict[str, Any] = Field(
        {},
        json_schema_extra={"x-kubernetes-preserve-unknown-fields": True},
        description="A pod template (metadata and spec) that is merged into the workers', by Kubernetes' "
        "list keys. The worker's container is named worker.",
    )

    @property
    def downloads(self) -> bool:
        """Whether the pods need a volume for downloads."""
        return self.model.asks_for_modular or any(uri.parse(text).is_downloaded for text in self.model.uris)

    @property
    def claims(self) -> list[str]:
        """The PVCs from which the pods read models."""
        return [claim for text in self.model.uris if (claim := uri.parse(text).claim_to_mount)]

    @property
    def needs_job_server_for_keys(self) -> bool:
        """Whether the gateway may have to check a client's key while there is no worker to ask."""
        fewest = self.autoscaling.min_replicas if self.autoscaling else self.replicas
        return self.gateway.expose and self.serving.api_key_secret_ref is not None and fewest == 0
