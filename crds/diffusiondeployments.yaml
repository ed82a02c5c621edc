# Generated from api/ by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: diffusiondeployments.offload.diffusion.dev
spec:
  group: offload.diffusion.dev
  scope: Namespaced
  names:
    kind: DiffusionDeployment
    plural: diffusiondeployments
    singular: diffusiondeployment
    shortNames:
    - ddep
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Workers
      type: integer
      jsonPath: .status.readyReplicas
    - name: Strategy
      type: string
      jsonPath: .status.policy.strategy
    - name: Fallback
      type: string
      jsonPath: .status.fallbackReasons[0].reason
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Serving
      type: string
      jsonPath: .status.readySummary
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Model
      type: string
      jsonPath: .spec.model.uri
      priority: 1
    - name: URL
      type: string
      jsonPath: .status.url
      priority: 1
    - name: Pool
      type: string
      jsonPath: .spec.pool.name
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: Serves a diffusers pipeline from GPUs that need not be large enough to hold it.
        required:
        - spec
        properties:
          spec:
            description: What to serve, and how.
            properties:
              model:
                properties:
                  uri:
                    description: 'Where the diffusers pipeline is: hf://owner/name[@revision], pvc://claim/path,
                      s3://bucket/prefix (or gs:// or az://, both untested), or file:///path within the worker''s
                      container.'
                    maxLength: 1024
                    type: string
                  weightName:
                    maxLength: 253
                    pattern: ^([.]*[^./\\\x00-\x1f\x7f][^/\\\x00-\x1f\x7f]*/)*[.]*[^./\\\x00-\x1f\x7f][^/\\\x00-\x1f\x7f]*$
                    type: string
                    description: The checkpoint file under uri, for a model in one file. It needs configUri.
                  configUri:
                    maxLength: 1024
                    type: string
                    description: 'For a model in one file: a diffusers pipeline of the same kind, which gives the
                      configs and tokenizers. Its weights are not downloaded.'
                  pipelineClass:
                    maxLength: 127
                    pattern: ^[A-Z][A-Za-z0-9_]*$
                    type: string
                    description: A pipeline class of diffusers, in place of the one in model_index.json.
                  workflows:
                    description: 'For a modular pipeline: which of its workflows to offer, and which of its opt-in
                      flags, such as use_pe. Only their components are loaded. Absent: all that it has components
                      for.'
                    items:
                      maxLength: 63
                      pattern: ^[A-Za-z0-9_]+$
                      type: string
                    maxItems: 64
                    type: array
                  disableSafetyChecker:
                    description: 'Serve PAN2 or Cosmos 3 without its safety checker, which needs a package that
                      the worker''s image lacks. Check that the model''s licence allows it. Default: false.'
                    type: boolean
                  scheduler:
                    properties:
                      className:
                        maxLength: 127
                        pattern: ^[A-Z][A-Za-z0-9_]*$
                        type: string
                        description: 'A scheduler class of diffusers. Absent: the pipeline''s own.'
                      config:
                        description: Settings of that class. The others come from the pipeline's own scheduler.
                        maxProperties: 64
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Another scheduler, or other settings for it.
                  dtype:
                    description: 'The dtype that DiTs and encoders run in; auto is each one''s own in the checkpoint.
                      VAEs keep their own. Default: auto.'
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - float32
                    type: string
                  variant:
                    maxLength: 63
                    pattern: ^[A-Za-z0-9_]+$
                    type: string
                    description: Which weight files to read, such as fp16. Components without it use their plain
                      files.
                  vaeTiling:
                    description: 'Have the VAE work on one image and one tile at a time. This takes far less device
                      memory, and changes large images slightly. Default: false.'
                    type: boolean
                  tokenSecretRef:
                    properties:
                      name:
                        description: Name of a Secret in the resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      key:
                        description: 'The key within the Secret. Default: token.'
                        maxLength: 253
                        pattern: ^[-._A-Za-z0-9]+$
                        type: string
                    required:
                    - name
                    type: object
                    description: A Hub token, for hf:// models.
                  credentialsSecretRef:
                    properties:
                      name:
                        description: Name of a Secret in the resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                    description: 'A Secret whose keys become the worker''s variables, such as AWS_ACCESS_KEY_ID,
                      for models in a bucket. Absent: the pod''s own identity.'
                  cacheClaimName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: A PersistentVolumeClaim that keeps downloads, measurements and compiled graphs.
                  cacheMaxSize:
                    maxLength: 32
                    maximum: 9007199254740991
                    minimum: 0
                    pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                    x-kubernetes-int-or-string: true
                    description: Above this size, old downloads that no pod uses are removed from the cache. Files
                      that no worker fetched are never removed.
                  loras:
                    description: LoRAs that a request may pick. Only those in use are on the device.
                    items:
                      properties:
                        name:
                          description: What a request calls it.
                          maxLength: 63
                          pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                          type: string
                        uri:
                          description: 'Where it is, in the forms of model.uri: a repository, a folder or a .safetensors
                            file.'
                          maxLength: 1024
                          type: string
                        weightName:
                          maxLength: 253
                          pattern: ^([.]*[^./\\\x00-\x1f\x7f][^/\\\x00-\x1f\x7f]*/)*[^/\\\x00-\x1f\x7f]+[.]safetensors$
                          type: string
                          description: The file, where the repository or folder has several. It may be in a subfolder.
                        default:
                          type: boolean
                          description: 'Apply it to requests that name no LoRA. Default: false.'
                        scale:
                          description: 'Its strength, unless a request gives one. Default: 1.0.'
                          maximum: 100
                          minimum: -100
                          type: number
                        component:
                          maxLength: 63
                          pattern: ^[A-Za-z0-9_]+$
                          type: string
                          description: The one DiT that the file is for, such as transformer_2, whatever its keys
                            say.
                      required:
                      - name
                      - uri
                      type: object
                    maxItems: 256
                    type: array
                  loraFolder:
                    maxLength: 1024
                    type: string
                    description: A folder, in the forms of model.uri. Each .safetensors file in it is a LoRA under
                      its file's name, even one that is added later.
                  components:
                    additionalProperties:
                      properties:
                        uri:
                          maxLength: 1024
                          type: string
                          description: 'Where this component comes from, in the forms of model.uri: a model''s folder,
                            or one safetensors or GGUF file. The base''s own weights for it are not downloaded.'
                        weightName:
                          maxLength: 253
                          pattern: ^([.]*[^./\\\x00-\x1f\x7f][^/\\\x00-\x1f\x7f]*/)*[.]*[^./\\\x00-\x1f\x7f][^/\\\x00-\x1f\x7f]*$
                          type: string
                          description: The file or subfolder under uri, where there are several.
                        role:
                          enum:
                          - dit
                          - text_encoder
                          - image_encoder
                          - vae
                          - other
                          type: string
                          description: What the component is, where discovery gets it wrong.
                        blocks:
                          items:
                            maxLength: 253
                            pattern: ^[A-Za-z0-9_]+([.][A-Za-z0-9_]+)*$
                            type: string
                          maxItems: 32
                          minItems: 1
                          type: array
                          description: Dotted paths of the module lists whose members are streamed, such as transformer_blocks.
                            A path to a single module makes that module one block.
                        onDemand:
                          description: 'Keep the component on the host, and put all of it on the device only while
                            it runs. Default: false.'
                          type: boolean
                        dtype:
                          enum:
                          - auto
                          - bfloat16
                          - float16
                          - float32
                          type: string
                          description: This component's dtype, in place of model.dtype.
                      type: object
                    description: Overrides of source, discovery and dtype, by name in the model's index. A new name
                      adds a component.
                    maxProperties: 32
                    type: object
                required:
                - uri
                type: object
                description: The pipeline to serve.
              accelerator:
                properties:
                  type:
                    description: 'One of cuda, rocm, xpu, npu, musa, cpu, emulated, or a plug-in''s name. emulated
                      runs the offload engine on the CPU. Default: cuda.'
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                  resourceName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                    type: string
                    description: The resource to request for each rank, and the taint to tolerate. By default the
                      type's usual one (nvidia.com/gpu for cuda), and none for cpu, emulated and plug-ins.
                  linkRate:
                    maxLength: 32
                    maximum: 9007199254740991
                    minimum: 0
                    pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                    x-kubernetes-int-or-string: true
                    description: 'For emulated only: bytes a second from host to device. Absent or 0: no limit.'
                  deviceMemory:
                    maxLength: 32
                    maximum: 9007199254740991
                    minimum: 0
                    pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                    x-kubernetes-int-or-string: true
                    description: 'For emulated only: the size of the device''s memory. Absent or 0: no limit.'
                  memoryBudget:
                    maxLength: 32
                    maximum: 9007199254740991
                    minimum: 0
                    pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                    x-kubernetes-int-or-string: true
                    description: The device memory that each rank stays under, its context included. The worker
                      measures its largest request, and keeps as many DiT blocks resident as the rest holds. Sizes
                      that serving.limits leaves unset are then limited to one default request.
                type: object
                description: The device that each rank runs on.
              offload:
                properties:
                  mode:
                    description: 'auto: each worker takes the fastest placement that fits its device. module: whole
                      components move to the device one at a time. layer: their blocks are streamed.'
                    enum:
                    - auto
                    - module
                    - layer
                    type: string
                  components:
                    items:
                      enum:
                      - dit
                      - text_encoder
                      type: string
                    maxItems: 8
                    minItems: 1
                    type: array
                    description: What to offload. dit covers transformers and UNets. It is required, except that
                      auto may offload both if this is absent.
                  layerOptions:
                    properties:
                      dit:
                        properties:
                          weightTransfer:
                            description: 'rank-local: each rank copies whole blocks. allgather: each rank copies
                              a share, and gathers the rest from the other data- and context-parallel ranks. Default:
                              rank-local.'
                            enum:
                            - rank-local
                            - allgather
                            type: string
                          residentLayers:
                            description: 'Blocks of each DiT that stay on the device. The worker chooses which.
                              Default: 0.'
                            maximum: 100000
                            minimum: 0
                            type: integer
                        type: object
                        description: Options for the DiTs.
                      text_encoder:
                        properties:
                          weightTransfer:
                            description: 'rank-local: each rank copies whole blocks. allgather: each rank copies
                              a share, and gathers the rest from the other data- and context-parallel ranks. Default:
                              rank-local.'
                            enum:
                            - rank-local
                            - allgather
                            type: string
                          residentLayers:
                            description: 'Blocks of each DiT that stay on the device. The worker chooses which.
                              Default: 0.'
                            maximum: 100000
                            minimum: 0
                            type: integer
                        type: object
                        description: Options for the text encoders.
                    type: object
                    description: 'Options per component, in layer mode. mode: auto takes only weightTransfer: allgather.'
                  pinMemory:
                    type: boolean
                    description: 'true keeps the weights in pinned host memory, the fastest source. false streams
                      them from the checkpoint''s mapping through small staging buffers. Absent: legacyOffload.pinCpuMemory.'
                  compression:
                    description: 'Whether offloaded bfloat16 weights are compressed, to about 0.71 of their size
                      and with every bit kept. auto: where the worker finds that faster. lossless: always, or else
                      a fallback is reported. none: never. Default: auto.'
                    enum:
                    - auto
                    - lossless
                    - none
                    type: string
                required:
                - mode
                type: object
                description: 'What to keep in host memory. Absent: no offload.'
              legacyOffload:
                properties:
                  enableCpuOffload:
                    description: 'Ask for model_level. Default: false.'
                    type: boolean
                  enableLayerwiseOffload:
                    description: 'Ask for layer_wise; beats enableCpuOffload. Default: false.'
                    type: boolean
                  enableDistributedLayerwiseOffload:
                    description: 'Ask for distributed_layer_wise; beats both other flags. Default: false.'
                    type: boolean
                  dloUseAllgather:
                    description: 'Under distributed_layer_wise, use AllGather. Default: true.'
                    type: boolean
                  dloResidentLayers:
                    description: 'Under distributed_layer_wise, DiT blocks that stay on the device. Default: 0.'
                    maximum: 100000
                    minimum: 0
                    type: integer
                  dloHostRegistrationLimitGib:
                    description: 'Under distributed_layer_wise, the most GiB of weights to pin. 0: no cap. Default:
                      0.'
                    maximum: 1000000
                    minimum: 0
                    type: number
                  hostWeightRuntimeMode:
                    description: 'As hostStore.policy, which wins. The store itself is hostStore.claimName. Default:
                      disabled.'
                    enum:
                    - disabled
                    - preferred
                    - required
                    type: string
                  pinCpuMemory:
                    description: 'As offload.pinMemory, which wins. Default: true.'
                    type: boolean
                type: object
                description: vLLM-Omni's older offload flags. They select the DiT alone.
              hostStore:
                properties:
                  claimName:
                    description: A PersistentVolumeClaim that the pods of one node share. Only on tmpfs can it be
                      pinned.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  policy:
                    enum:
                    - Preferred
                    - Required
                    type: string
                    description: 'With no usable store, Preferred serves from a private copy and Required exits.
                      Absent: Preferred, unless legacyOffload.hostWeightRuntimeMode is required.'
                  maxSize:
                    maxLength: 32
                    maximum: 9007199254740991
                    minimum: 0
                    pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                    x-kubernetes-int-or-string: true
                    description: 'The most that all entries may take. Those that no worker uses are evicted, oldest
                      first. Absent: nine tenths of the volume.'
                required:
                - claimName
                type: object
                description: One host copy of the offloaded weights for all pods of a node.
              parallel:
                properties:
                  dataParallelSize:
                    description: 'Rank groups in a pod. Each takes its own requests, and has tensorParallelSize
                      times contextParallelSize ranks. Default: 1.'
                    maximum: 64
                    minimum: 1
                    type: integer
                  tensorParallelSize:
                    description: 'The ranks of a rank group that split each layer of a DiT, by the model''s own
                      plan. Default: 1.'
                    maximum: 64
                    minimum: 1
                    type: integer
                  contextParallelSize:
                    description: 'The ranks of a rank group that split a request''s tokens, by the model''s own
                      plan. They share one host copy of the weights. Default: 1.'
                    maximum: 64
                    minimum: 1
                    type: integer
                  useHsdp:
                    description: 'Shard the DiTs'' blocks over the data- and context-parallel ranks with FSDP2.
                      Default: false.'
                    type: boolean
                type: object
                description: 'Ranks in a pod: data times tensor times context, one device each.'
              cache:
                properties:
                  backend:
                    description: 'The cache backend, which skips DiT blocks on some steps. Default: none.'
                    enum:
                    - none
                    - first_block
                    - mag_cache
                    - cache_dit
                    type: string
                  options:
                    properties:
                      threshold:
                        maximum: 1000
                        minimum: 0
                        type: number
                        description: 'The change below which blocks are skipped: higher is faster and less faithful.
                          Absent: 0.05 for first_block, 0.06 for mag_cache and 0.08 for cache_dit.'
                      magRatios:
                        items:
                          maximum: 1000
                          minimum: 0
                          type: number
                        maxItems: 1000
                        minItems: 1
                        type: array
                        description: 'For mag_cache: the model''s magnitude ratios, stretched to each request''s
                          steps. Only FLUX.1 has built-in ones.'
                      retentionRatio:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: 'For mag_cache: the share of first steps that run whole. Absent: 0.2.'
                      maxSkipSteps:
                        maximum: 10000
                        minimum: 1
                        type: integer
                        description: 'For mag_cache and cache_dit: the most steps in a row to skip. Absent: 3 for
                          mag_cache, and no limit for cache_dit.'
                      warmupSteps:
                        maximum: 10000
                        minimum: 2
                        type: integer
                        description: 'For cache_dit: the first steps, which run whole. Absent: 8.'
                      computeBlocks:
                        maximum: 10000
                        minimum: 1
                        type: integer
                        description: 'For cache_dit: the first blocks, which always run. Absent: 8, or half of a
                          list of blocks if that is fewer.'
                    type: object
                    description: The cache backend's settings.
                  promptEmbeddings:
                    description: 'Reuse the embeddings of repeated prompts, from 128 MiB of host memory a rank.
                      Default: false.'
                    type: boolean
                type: object
                description: Caches.
              quantization:
                description: 'Quantises the linear layers in the DiTs'' blocks, while loading. int8 and fp8 only
                  store the weights so. fp8-dynamic also multiplies in fp8, which needs bfloat16 and an NVIDIA GPU
                  of compute capability 8.9 or later. Default: none.'
                enum:
                - none
                - int8
                - fp8
                - fp8-dynamic
                type: string
              compile:
                type: boolean
                description: 'Compile the DiTs'' blocks with torch.compile before the worker is ready. Absent: with
                  offload.mode: auto or in a pool, a CUDA worker compiles if its steps wait for compute.'
              fallbackPolicy:
                description: 'Fail: a worker that would fall back exits with the reason instead. Default: Allow.'
                enum:
                - Allow
                - Fail
                type: string
              attentionBackend:
                maxLength: 63
                pattern: ^[a-z0-9_]+$
                type: string
                description: The DiTs' attention backend, by its name in diffusers, such as native or _native_cudnn.
                  The worker checks it against its platform.
              serving:
                properties:
                  jobStore:
                    properties:
                      uri:
                        maxLength: 1024
                        type: string
                        description: 'pvc://claim/path or s3://bucket/prefix, which all workers share. Absent: the
                          volume of the resource''s job server.'
                      credentialsSecretRef:
                        properties:
                          name:
                            description: Name of a Secret in the resource's namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - name
                        type: object
                        description: 'A Secret whose keys become the worker''s variables, such as AWS_ACCESS_KEY_ID,
                          for an s3:// uri. Absent: model.credentialsSecretRef, or else the pod''s own identity.'
                      ttlSeconds:
                        description: 'How long a job and its video are kept once it has ended. Default: 86400.'
                        maximum: 31536000
                        minimum: 1
                        type: integer
                      maxSize:
                        description: 'New jobs are refused while the store holds this much. It sizes the job server''s
                          PVC. Default: 10Gi.'
                        maxLength: 32
                        maximum: 9007199254740991
                        minimum: 0
                        pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                        x-kubernetes-int-or-string: true
                      leaseSeconds:
                        description: 'After this long without a sign of life, a worker''s jobs go to others. Default:
                          60.'
                        maximum: 3600
                        minimum: 3
                        type: integer
                    type: object
                    description: Where video jobs are kept, and for how long.
                  maxConcurrentRequests:
                    description: 'Requests that run on one rank group at a time. They share each copy of a streamed
                      block, which raises throughput where PCIe is the bottleneck. Default: 1.'
                    maximum: 16
                    minimum: 1
                    type: integer
                  queueSize:
                    description: 'Requests that may wait. Further ones get 429. Default: 16.'
                    maximum: 4096
                    minimum: 0
                    type: integer
                  jobTimeoutSeconds:
                    maximum: 604800
                    minimum: 1
                    type: integer
                    description: 'A video job fails once it has run for this long. Absent: it fails only if it makes
                      no progress for requestTimeoutSeconds.'
                  requestTimeoutSeconds:
                    description: 'A request''s deadline, its time in the queue included. A video job fails if it
                      makes no progress for this long. Default: 1800.'
                    maximum: 86400
                    minimum: 1
                    type: integer
                  stallTimeoutSeconds:
                    description: 'The worker restarts when one step, or one part of the decoding, takes this long.
                      Default: 600.'
                    maximum: 86400
                    minimum: 1
                    type: integer
                  apiKeySecretRef:
                    properties:
                      name:
                        description: Name of a Secret in the resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      key:
                        description: 'The key within the Secret. Default: token.'
                        maxLength: 253
                        pattern: ^[-._A-Za-z0-9]+$
                        type: string
                    required:
                    - name
                    type: object
                    description: API keys, one on each line. A request to /v1 must send one as its bearer token.
                  defaults:
                    properties:
                      steps:
                        maximum: 10000
                        minimum: 1
                        type: integer
                        description: num_inference_steps.
                      guidance:
                        maximum: 1000
                        minimum: 0
                        type: number
                        description: guidance_scale, or true_cfg_scale for Qwen-Image.
                      size:
                        maxLength: 11
                        pattern: ^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$
                        type: string
                        description: WIDTHxHEIGHT.
                      frames:
                        maximum: 10000
                        minimum: 1
                        type: integer
                        description: num_frames, for video.
                      fps:
                        maximum: 240
                        minimum: 1
                        type: integer
                        description: 'Frames a second, for video. Absent: the model''s own rate.'
                    type: object
                    description: 'Values for requests that send none. Absent: the model''s or the pipeline''s own.'
                  limits:
                    properties:
                      maxPixels:
                        description: 'Width times height of an image or a frame. Default: 4194304.'
                        maximum: 1073741824
                        minimum: 1
                        type: integer
                      maxFrames:
                        description: 'Frames of a video. Default: 257.'
                        maximum: 10000
                        minimum: 1
                        type: integer
                      maxSteps:
                        description: 'Denoising steps. While this is 200, a pipeline''s own default may be higher.
                          Default: 200.'
                        maximum: 10000
                        minimum: 1
                        type: integer
                      maxImages:
                        description: 'n: images for one request. Default: 10.'
                        maximum: 64
                        minimum: 1
                        type: integer
                      maxLoras:
                        description: 'LoRAs that one request names. Device memory is planned for the largest. Default:
                          8.'
                        maximum: 256
                        minimum: 1
                        type: integer
                      maxBodyBytes:
                        description: 'A request''s body. Default: 33554432.'
                        maximum: 1073741824
                        minimum: 1024
                        type: integer
                      maxUploadPixels:
                        description: 'Width times height of an uploaded image, before it is scaled down. Default:
                          65000000.'
                        maximum: 67108864
                        minimum: 1
                        type: integer
                      maxReferences:
                        description: 'Reference images of one request, for a model that combines several. Default:
                          16.'
                        maximum: 16
                        minimum: 1
                        type: integer
                      maxReferencePixels:
                        maximum: 1073741824
                        minimum: 4096
                        type: integer
                        description: 'Pixels of those images together. More are scaled down. Absent: four times
                          maxPixels.'
                      maxPromptTokens:
                        description: 'Tokens of one text that reach a text encoder. Most pipelines cut a prompt
                          far sooner. Default: 8192.'
                        maximum: 1048576
                        minimum: 1024
                        type: integer
                    type: object
                    description: Requests past these are refused before any device work.
                  warmup:
                    properties:
                      params:
                        description: Arguments of the pipeline that the warm-up cannot guess, such as a prompt in
                          a required format. They do not apply to requests.
                        maxProperties: 64
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: The trial run that a worker makes before it is ready.
                  aliases:
                    description: Further names that a request may give as its model, such as dall-e-3.
                    items:
                      maxLength: 256
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                  strictFields:
                    description: 'Refuse a request with a value that the model would ignore. Otherwise it is served,
                      and a Warning header names the field. Default: false.'
                    type: boolean
                type: object
                description: The HTTP API's defaults and limits.
              pool:
                properties:
                  name:
                    description: A DiffusionPool in the resource's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
                description: Serve the model from the pods of a DiffusionPool, beside its other members. The pool
                  then sets everything that belongs to a pod.
              replicas:
                description: 'Worker pods, unless autoscaling is set. Default: 1.'
                maximum: 10000
                minimum: 0
                type: integer
                default: 1
              autoscaling:
                properties:
                  minReplicas:
                    description: 'The fewest workers. With 0, a request to the gateway wakes the model. Default:
                      1.'
                    maximum: 10000
                    minimum: 0
                    type: integer
                  maxReplicas:
                    maximum: 10000
                    minimum: 1
                    type: integer
                    description: 'The most workers. Absent: minReplicas, and at least 1.'
                  targetConcurrency:
                    maximum: 10000
                    minimum: 1
                    type: integer
                    description: 'Running and waiting requests for each worker. Absent: as many as a worker runs
                      at once.'
                  idleSeconds:
                    description: 'A worker is removed once it has not been needed for this long. Default: 600.'
                    maximum: 604800
                    minimum: 1
                    type: integer
                type: object
                description: Have the operator choose the number of workers from the requests.
              gateway:
                properties:
                  expose:
                    description: 'Let the gateway''s clients reach this resource, as the model NAMESPACE/NAME. Default:
                      false.'
                    type: boolean
                  queueSize:
                    description: 'Requests that may wait at each gateway. Further ones get 429. Default: 256.'
                    maximum: 4096
                    minimum: 1
                    type: integer
                type: object
                description: Access through the gateway.
              rollout:
                properties:
                  maxSurge:
                    description: 'Pods above replicas during a rollout. Each needs spare devices. Default: 0.'
                    maximum: 10000
                    minimum: 0
                    type: integer
                  maxUnavailable:
                    description: 'Pods that may be missing during a rollout. Default: 1.'
                    maximum: 10000
                    minimum: 0
                    type: integer
                  drainSeconds:
                    description: 'How long an ending pod takes new requests, while Services and proxies stop sending
                      them. It then finishes those that it has. Default: 10.'
                    maximum: 3600
                    minimum: 0
                    type: integer
                  preflight:
                    description: 'Check a change in a Job without a GPU before any serving worker is replaced, and
                      resolve each hf:// URI to one commit. Default: true.'
                    type: boolean
                  startupTimeoutSeconds:
                    description: 'How long a worker may take to be scheduled, fetch, load and warm up before the
                      resource is Stalled. Default: 1800.'
                    maximum: 86400
                    minimum: 1
                    type: integer
                  autoRollback:
                    description: 'If a change leaves no worker serving and the new ones fail, return to the last
                      pod template that was Ready. The spec stays as written. Default: true.'
                    type: boolean
                  rollbackAfterSeconds:
                    description: 'How long new workers may wait for a node, a volume or their image before the change
                      counts as failed and the resource is Stalled. Allow for the time that a node autoscaler needs.
                      Default: 600.'
                    maximum: 86400
                    minimum: 1
                    type: integer
                type: object
                description: How workers are started and replaced.
              image:
                maxLength: 512
                pattern: ^[!-~]+$
                type: string
                description: 'The worker image. Absent: the operator''s default.'
              imagePullSecrets:
                description: Secrets for pulling the worker image.
                items:
                  properties:
                    name:
                      description: Name of a Secret in the resource's namespace.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 16
                type: array
              resources:
                properties:
                  requests:
                    properties:
                      cpu:
                        maxLength: 32
                        maximum: 9007199254740991
                        minimum: 0
                        pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                        x-kubernetes-int-or-string: true
                        description: Cores.
                      memory:
                        maxLength: 32
                        maximum: 9007199254740991
                        minimum: 0
                        pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                        x-kubernetes-int-or-string: true
                        description: Host memory, which holds the offloaded weights.
                      ephemeral-storage:
                        maxLength: 32
                        maximum: 9007199254740991
                        minimum: 0
                        pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                        x-kubernetes-int-or-string: true
                        description: Node disk, which holds downloads without a cache PVC.
                    type: object
                    description: What the scheduler reserves.
                  limits:
                    properties:
                      cpu:
                        maxLength: 32
                        maximum: 9007199254740991
                        minimum: 0
                        pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                        x-kubernetes-int-or-string: true
                        description: Cores.
                      memory:
                        maxLength: 32
                        maximum: 9007199254740991
                        minimum: 0
                        pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                        x-kubernetes-int-or-string: true
                        description: Host memory, which holds the offloaded weights.
                      ephemeral-storage:
                        maxLength: 32
                        maximum: 9007199254740991
                        minimum: 0
                        pattern: ^([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?$
                        x-kubernetes-int-or-string: true
                        description: Node disk, which holds downloads without a cache PVC.
                    type: object
                    description: What the worker may not exceed.
                  auto:
                    type: boolean
                    description: 'Request the memory and disk that the preflight plans, where nothing else sets
                      them. Absent: true with any offload, and otherwise false.'
                type: object
                description: The worker's host resources. Devices are added from accelerator and parallel.
              podTemplate:
                description: A pod template (metadata and spec) that is merged into the workers', by Kubernetes'
                  list keys. The worker's container is named worker.
                type: object
                x-kubernetes-preserve-unknown-fields: true
            required:
            - model
            type: object
            x-kubernetes-validations:
            - rule: '!(has(self.pool) && self.?model.?cacheClaimName.hasValue())'
              message: 'PoolOwnsField: model.cacheClaimName belongs to the pool. Set the DiffusionPool''s cacheClaimName,
                or remove spec.pool to give the model pods of its own.'
              fieldPath: .model.cacheClaimName
            - rule: '!(has(self.pool) && self.?model.?cacheMaxSize.hasValue())'
              message: 'PoolOwnsField: model.cacheMaxSize belongs to the pool. Set the DiffusionPool''s cacheMaxSize,
                or remove spec.pool to give the model pods of its own.'
              fieldPath: .model.cacheMaxSize
            - rule: '!(has(self.pool) && self.?model.?tokenSecretRef.hasValue())'
              message: 'PoolOwnsField: model.tokenSecretRef belongs to the pool. Set the DiffusionPool''s tokenSecretRef,
                or remove spec.pool to give the model pods of its own.'
              fieldPath: .model.tokenSecretRef
            - rule: '!(has(self.pool) && self.?model.?credentialsSecretRef.hasValue())'
              message: 'PoolOwnsField: model.credentialsSecretRef belongs to the pool. Set the DiffusionPool''s
                credentialsSecretRef, or remove spec.pool to give the model pods of its own.'
              fieldPath: .model.credentialsSecretRef
            - rule: '!(has(self.pool) && self.?serving.?jobStore.hasValue())'
              message: 'PoolOwnsField: serving.jobStore belongs to the pool. Set the DiffusionPool''s serving.jobStore,
                or remove spec.pool to give the model pods of its own.'
              fieldPath: .serving.jobStore
            - rule: '!(has(self.pool) && self.?serving.?maxConcurrentRequests.hasValue())'
              message: 'PoolOwnsField: serving.maxConcurrentRequests belongs to the pool. Set the DiffusionPool''s
                serving.maxConcurrentRequests, or remove spec.pool to give the model pods of its own.'
              fieldPath: .serving.maxConcurrentRequests
            - rule: '!(has(self.pool) && self.?serving.?queueSize.hasValue())'
              message: 'PoolOwnsField: serving.queueSize belongs to the pool. Set the DiffusionPool''s serving.queueSize,
                or remove spec.pool to give the model pods of its own.'
              fieldPath: .serving.queueSize
            - rule: '!(has(self.pool) && self.?serving.?jobTimeoutSeconds.hasValue())'
              message: 'PoolOwnsField: serving.jobTimeoutSeconds belongs to the pool. Set the DiffusionPool''s serving.jobTimeoutSeconds,
                or remove spec.pool to give the model pods of its own.'
              fieldPath: .serving.jobTimeoutSeconds
            - rule: '!(has(self.pool) && self.?serving.?requestTimeoutSeconds.hasValue())'
              message: 'PoolOwnsField: serving.requestTimeoutSeconds belongs to the pool. Set the DiffusionPool''s
                serving.requestTimeoutSeconds, or remove spec.pool to give the model pods of its own.'
              fieldPath: .serving.requestTimeoutSeconds
            - rule: '!(has(self.pool) && self.?serving.?stallTimeoutSeconds.hasValue())'
              message: 'PoolOwnsField: serving.stallTimeoutSeconds belongs to the pool. Set the DiffusionPool''s
                serving.stallTimeoutSeconds, or remove spec.pool to give the model pods of its own.'
              fieldPath: .serving.stallTimeoutSeconds
            - rule: '!(has(self.pool) && self.?serving.?apiKeySecretRef.hasValue())'
              message: 'PoolOwnsField: serving.apiKeySecretRef belongs to the pool. Set the DiffusionPool''s serving.apiKeySecretRef,
                or remove spec.pool to give the model pods of its own.'
              fieldPath: .serving.apiKeySecretRef
            - rule: '!(has(self.pool) && self.?accelerator.hasValue())'
              message: 'PoolOwnsField: accelerator belongs to the pool. Set the DiffusionPool''s accelerator, or
                remove spec.pool to give the model pods of its own.'
              fieldPath: .accelerator
            - rule: '!(has(self.pool) && self.?autoscaling.hasValue())'
              message: 'PoolOwnsField: autoscaling belongs to the pool. Set the DiffusionPool''s autoscaling, or
                remove spec.pool to give the model pods of its own.'
              fieldPath: .autoscaling
            - rule: '!(has(self.pool) && self.?rollout.hasValue())'
              message: 'PoolOwnsField: rollout belongs to the pool. Set the DiffusionPool''s rollout, or remove
                spec.pool to give the model pods of its own.'
              fieldPath: .rollout
            - rule: '!(has(self.pool) && self.?image.hasValue())'
              message: 'PoolOwnsField: image belongs to the pool. Set the DiffusionPool''s image, or remove spec.pool
                to give the model pods of its own.'
              fieldPath: .image
            - rule: '!(has(self.pool) && self.?imagePullSecrets.hasValue())'
              message: 'PoolOwnsField: imagePullSecrets belongs to the pool. Set the DiffusionPool''s imagePullSecrets,
                or remove spec.pool to give the model pods of its own.'
              fieldPath: .imagePullSecrets
            - rule: '!(has(self.pool) && self.?resources.hasValue())'
              message: 'PoolOwnsField: resources belongs to the pool. Set the DiffusionPool''s resources, or remove
                spec.pool to give the model pods of its own.'
              fieldPath: .resources
            - rule: '!(has(self.pool) && self.?podTemplate.hasValue())'
              message: 'PoolOwnsField: podTemplate belongs to the pool. Set the DiffusionPool''s podTemplate, or
                remove spec.pool to give the model pods of its own.'
              fieldPath: .podTemplate
            - rule: '!(has(self.pool) && self.replicas != 1)'
              message: 'PoolOwnsField: replicas belongs to the pool. Scale the DiffusionPool, or remove spec.pool
                to give the model pods of its own.'
              fieldPath: .replicas
            - rule: '!(has(self.pool) && self.?offload.hasValue())'
              message: 'NotSupportedInPool: offload cannot be used in a pool: a pool places each member as offload.mode:
                auto does. Remove it, or remove spec.pool to give the model pods of its own.'
              fieldPath: .offload
            - rule: '!(has(self.pool) && self.?legacyOffload.hasValue())'
              message: 'NotSupportedInPool: legacyOffload cannot be used in a pool: a pool places each member as
                offload.mode: auto does. Remove it, or remove spec.pool to give the model pods of its own.'
              fieldPath: .legacyOffload
            - rule: '!(has(self.pool) && self.?hostStore.hasValue())'
              message: 'NotSupportedInPool: hostStore cannot be used in a pool: a pool''s worker holds and evicts
                its members'' host copies itself. Remove it, or remove spec.pool to give the model pods of its own.'
              fieldPath: .hostStore
            - rule: '!(has(self.pool) && self.?parallel.hasValue())'
              message: 'NotSupportedInPool: parallel cannot be used in a pool: a pool''s pods have one GPU each.
                Remove it, or remove spec.pool to give the model pods of its own.'
              fieldPath: .parallel
            - rule: '!(self.?parallel.?dataParallelSize.orValue(1) > 1 && self.?cache.?backend.orValue(''none'')
                != ''none'' && (has(self.offload) ? self.?offload.?layerOptions.?dit.?weightTransfer.orValue('''')
                == ''allgather'' || self.?offload.?layerOptions.?text_encoder.?weightTransfer.orValue('''') == ''allgather''
                : self.?legacyOffload.?enableDistributedLayerwiseOffload.orValue(false) && self.?legacyOffload.?dloUseAllgather.orValue(true)))'
              message: 'AllGatherCacheConflict: cache.backend cannot be used with AllGather (offload.layerOptions.*.weightTransfer,
                or legacyOffload.dloUseAllgather) when parallel.dataParallelSize is above 1: each rank group would
                skip different blocks, and so need different collectives. Use weightTransfer: rank-local (or dloUseAllgather:
                false), or cache.backend: none, or dataParallelSize: 1 with more replicas.'
              fieldPath: .cache.backend
            - rule: '!(self.?parallel.?dataParallelSize.orValue(1) > 1 && self.?cache.?promptEmbeddings.orValue(false)
                && self.?offload.?layerOptions.?text_encoder.?weightTransfer.orValue('''') == ''allgather'')'
              message: 'AllGatherPromptCacheConflict: cache.promptEmbeddings cannot be used with offload.layerOptions.text_encoder.weightTransfer:
                allgather when parallel.dataParallelSize is above 1: a hit in one rank group would skip its collectives.
                Use weightTransfer: rank-local for text_encoder, or cache.promptEmbeddings: false, or dataParallelSize:
                1 with more replicas.'
              fieldPath: .cache.promptEmbeddings
            - rule: '!((self.?offload.?layerOptions.?dit.?residentLayers.orValue(0) > 0 && self.?offload.?layerOptions.?dit.?weightTransfer.orValue('''')
                == ''allgather'') || (self.?legacyOffload.?dloResidentLayers.orValue(0) > 0 && self.?legacyOffload.?dloUseAllgather.orValue(true)))'
              message: 'ResidentLayersNeedRankLocal: offload.layerOptions.dit.residentLayers (or legacyOffload.dloResidentLayers)
                cannot be used with AllGather on the DiT. Use weightTransfer: rank-local (or dloUseAllgather: false;
                it defaults to true), or no resident layers.'
            - rule: '!(self.?offload.?layerOptions.?text_encoder.?residentLayers.orValue(0) > 0)'
              message: 'ResidentLayersOnlyForDit: offload.layerOptions.text_encoder.residentLayers is above 0, but
                only a DiT has resident layers. Remove it, or take text_encoder out of offload.components to keep
                all of it on the device.'
              fieldPath: .offload.layerOptions.text_encoder.residentLayers
            - rule: '!((self.?offload.?layerOptions.?dit.hasValue() || self.?offload.?layerOptions.?text_encoder.hasValue())
                && (self.offload.mode == ''module'' || self.offload.mode == ''auto'' && (self.?offload.?layerOptions.?dit.hasValue()
                && !(self.?offload.?layerOptions.?dit.?weightTransfer.orValue('''') == ''allgather'') || self.?offload.?layerOptions.?text_encoder.hasValue()
                && !(self.?offload.?layerOptions.?text_encoder.?weightTransfer.orValue('''') == ''allgather''))))'
              message: 'LayerOptionsNeedLayerMode: offload.layerOptions is set, but offload.mode is module, which
                moves whole components, or auto, which chooses all options but weightTransfer: allgather itself.
                Use mode: layer, or remove layerOptions. With mode: auto, keep only those that ask for allgather.'
              fieldPath: .offload.layerOptions
            - rule: '!(has(self.offload) && self.offload.mode != ''auto'' && !has(self.offload.components))'
              message: 'InvalidField: spec.offload.components is required. Add it, as in [dit, text_encoder], or
                use mode: auto.'
              fieldPath: .offload.components
            - rule: '!(self.?offload.?compression.orValue('''') == ''lossless'' && !has(self.hostStore) && !self.?offload.?pinMemory.orValue(self.?legacyOffload.?pinCpuMemory.orValue(true)))'
              message: 'InvalidField: offload.compression is lossless, but weights that are not pinned are read
                from the checkpoint as they are. Set offload.pinMemory: true, add a hostStore, or remove offload.compression.'
              fieldPath: .offload.compression
            - rule: '!((self.?offload.?layerOptions.?dit.hasValue() && !(!has(self.offload.components) || ''dit''
                in self.offload.components)) || (self.?offload.?layerOptions.?text_encoder.hasValue() && !(!has(self.offload.components)
                || ''text_encoder'' in self.offload.components)))'
              message: 'LayerOptionsForUnselectedComponent: offload.layerOptions names a component that is not in
                offload.components. Add the component to components, or remove its options.'
              fieldPath: .offload.layerOptions
            - rule: '!(has(self.offload) && (!self.?legacyOffload.?dloUseAllgather.orValue(true) || self.?legacyOffload.?dloResidentLayers.orValue(0)
                > 0 || self.?legacyOffload.?dloHostRegistrationLimitGib.orValue(0.0) > 0.0 || self.?legacyOffload.?hostWeightRuntimeMode.orValue(''disabled'')
                != ''disabled''))'
              message: 'LegacyOptionConflict: offload is set beside a non-default legacyOffload.dloUseAllgather,
                dloResidentLayers, dloHostRegistrationLimitGib or hostWeightRuntimeMode. Remove those options and
                use offload.layerOptions, or remove offload.'
              fieldPath: .legacyOffload
            - rule: '!(has(self.offload) && !((self.?legacyOffload.?enableDistributedLayerwiseOffload.orValue(false)
                ? ''distributed'' : self.?legacyOffload.?enableLayerwiseOffload.orValue(false) ? ''layer'' : self.?legacyOffload.?enableCpuOffload.orValue(false)
                ? ''module'' : ''none'') in [''none'', (self.offload.mode == ''layer'' && (self.?offload.?layerOptions.?dit.?weightTransfer.orValue('''')
                == ''allgather'' || self.?offload.?layerOptions.?text_encoder.?weightTransfer.orValue('''') == ''allgather''
                || self.?offload.?layerOptions.?dit.?residentLayers.orValue(0) > 0) ? ''distributed'' : self.offload.mode)]))'
              message: 'LegacyStrategyConflict: offload and the legacyOffload.enable* flags ask for different strategies.
                Remove the flags, or remove offload.'
              fieldPath: .legacyOffload
            - rule: '!(self.?parallel.?useHsdp.orValue(false) && (has(self.offload) ? self.?offload.?layerOptions.?dit.?weightTransfer.orValue('''')
                == ''allgather'' || self.?offload.?layerOptions.?text_encoder.?weightTransfer.orValue('''') == ''allgather''
                : self.?legacyOffload.?enableDistributedLayerwiseOffload.orValue(false) && self.?legacyOffload.?dloUseAllgather.orValue(true)))'
              message: 'AllGatherHsdpConflict: parallel.useHsdp cannot be used with AllGather (offload.layerOptions.*.weightTransfer,
                or legacyOffload.dloUseAllgather): the weights would be sharded twice. Use weightTransfer: rank-local
                (or dloUseAllgather: false), or useHsdp: false.'
              fieldPath: .parallel.useHsdp
            - rule: '!(self.?parallel.?useHsdp.orValue(false) && self.?parallel.?dataParallelSize.orValue(1) > 1
                && self.?cache.?backend.orValue(''none'') != ''none'')'
              message: 'HsdpCacheConflict: cache.backend cannot be used with parallel.useHsdp when parallel.dataParallelSize
                is above 1: FSDP2 gathers each block, and the ranks would skip different ones. Use cache.backend:
                none, or useHsdp: false, or dataParallelSize: 1.'
              fieldPath: .cache.backend
            - rule: '!(self.?parallel.?useHsdp.orValue(false) && (self.?parallel.?dataParallelSize.orValue(1) >
                1 || self.?parallel.?contextParallelSize.orValue(1) > 1) && (self.?quantization.orValue(''none'')
                != ''none'' || (has(self.offload) ? self.offload.mode == ''module'' && (!has(self.offload.components)
                || ''dit'' in self.offload.components) : (self.?legacyOffload.?enableDistributedLayerwiseOffload.orValue(false)
                ? ''distributed'' : self.?legacyOffload.?enableLayerwiseOffload.orValue(false) ? ''layer'' : self.?legacyOffload.?enableCpuOffload.orValue(false)
                ? ''module'' : ''none'') == ''module'')))'
              message: 'HsdpConflict: parallel.useHsdp cannot be used with quantization or with module offload of
                the DiT when parallel.dataParallelSize or contextParallelSize is above 1: FSDP2 shards plain tensors,
                and never holds a whole DiT. Use offload.mode: layer and quantization: none, or AllGather in place
                of useHsdp.'
              fieldPath: .parallel.useHsdp
            - rule: '!(self.?quantization.orValue(''none'') == ''fp8-dynamic'' && (self.?accelerator.?type.orValue(''cuda'')
                in [''rocm'', ''xpu'', ''npu'', ''musa'', ''cpu''] || ((!has(self.model.components) || size(self.model.components)
                == 0) && self.?model.?dtype.orValue(''auto'') in [''float16'', ''float32''])))'
              message: 'Fp8Conflict: quantization: fp8-dynamic needs a DiT in bfloat16, on an NVIDIA GPU or the
                emulated device. Use accelerator.type: cuda and model.dtype: bfloat16, or quantization: fp8.'
              fieldPath: .quantization
            - rule: '!(self.?parallel.?tensorParallelSize.orValue(1) > 1 && has(self.model.loras) && size(self.model.loras)
                > 0)'
              message: 'TensorParallelConflict: model.loras cannot be used with parallel.tensorParallelSize above
                1: a model''s plan splits its own layers, not a LoRA''s. Merge the LoRA into the checkpoint, or
                use tensorParallelSize: 1.'
              fieldPath: .model.loras
            - rule: '!(self.?parallel.?tensorParallelSize.orValue(1) > 1 && has(self.model.loraFolder))'
              message: 'TensorParallelConflict: model.loraFolder cannot be used with parallel.tensorParallelSize
                above 1: a model''s plan splits its own layers, not a LoRA''s. Use tensorParallelSize: 1.'
              fieldPath: .model.loraFolder
            - rule: '!(self.?parallel.?tensorParallelSize.orValue(1) > 1 && self.?compile.orValue(false) && self.?cache.?backend.orValue(''none'')
                in [''first_block'', ''cache_dit''])'
              message: 'TensorParallelConflict: compile cannot be used with first_block or cache_dit when parallel.tensorParallelSize
                is above 1: each rank tunes its own kernels, so they could disagree on what to skip. Use mag_cache,
                or compile: false.'
              fieldPath: .compile
            - rule: '!(self.?parallel.?contextParallelSize.orValue(1) > 1 && self.?cache.?backend.orValue(''none'')
                == ''cache_dit'')'
              message: 'ContextParallelConflict: cache.backend: cache_dit cannot be used when parallel.contextParallelSize
                is above 1: each rank would decide from its own tokens which blocks to skip. Use cache.backend:
                first_block or mag_cache, on which the ranks agree, or contextParallelSize: 1.'
              fieldPath: .cache.backend
            - rule: '!(self.?serving.?maxConcurrentRequests.orValue(1) > 1 && !(has(self.offload) ? self.offload.mode
                != ''module'' && (!has(self.offload.components) || ''dit'' in self.offload.components) : (self.?legacyOffload.?enableDistributedLayerwiseOffload.orValue(false)
                ? ''distributed'' : self.?legacyOffload.?enableLayerwiseOffload.orValue(false) ? ''layer'' : self.?legacyOffload.?enableCpuOffload.orValue(false)
                ? ''module'' : ''none'') in [''layer'', ''distributed'']))'
              message: 'ConcurrencyNeedsStreaming: serving.maxConcurrentRequests above 1 lets requests share the
                copies of streamed blocks, and this spec does not stream the DiT. Use offload.mode: layer or auto
                with dit among its components, or maxConcurrentRequests: 1.'
              fieldPath: .serving.maxConcurrentRequests
            - rule: '!(self.?serving.?maxConcurrentRequests.orValue(1) > 1 && (self.?parallel.?tensorParallelSize.orValue(1)
                > 1 || self.?parallel.?contextParallelSize.orValue(1) > 1 || (self.?parallel.?dataParallelSize.orValue(1)
                > 1 && (self.?parallel.?useHsdp.orValue(false) || (has(self.offload) ? self.?offload.?layerOptions.?dit.?weightTransfer.orValue('''')
                == ''allgather'' || self.?offload.?layerOptions.?text_encoder.?weightTransfer.orValue('''') == ''allgather''
                : self.?legacyOffload.?enableDistributedLayerwiseOffload.orValue(false) && self.?legacyOffload.?dloUseAllgather.orValue(true))))))'
              message: 'ConcurrencyCollectiveConflict: serving.maxConcurrentRequests above 1 cannot be used with
                AllGather, useHsdp, tensor parallelism or context parallelism: the ranks would reach their collectives
                in different orders. Use rank-local transfer with dataParallelSize alone, or maxConcurrentRequests:
                1.'
              fieldPath: .serving.maxConcurrentRequests
            - rule: '!(self.?fallbackPolicy.orValue('''') == ''Fail'' && (has(self.offload) || (self.?legacyOffload.?enableDistributedLayerwiseOffload.orValue(false)
                ? ''distributed'' : self.?legacyOffload.?enableLayerwiseOffload.orValue(false) ? ''layer'' : self.?legacyOffload.?enableCpuOffload.orValue(false)
                ? ''module'' : ''none'') != ''none'') && self.?offload.?mode.orValue('''') != ''auto'' && (self.?quantization.orValue(''none'')
                != ''none'' || self.?parallel.?useHsdp.orValue(false) || self.?parallel.?tensorParallelSize.orValue(1)
                > 1 || self.?accelerator.?type.orValue(''cuda'') == ''cpu''))'
              message: 'FallbackCertain: fallbackPolicy is Fail, but offload always falls back with quantization,
                parallel.useHsdp, parallel.tensorParallelSize above 1 or accelerator.type: cpu. Use fallbackPolicy:
                Allow, or remove that setting, or remove the offload.'
              fieldPath: .fallbackPolicy
            - rule: '!(!self.model.uri.matches(r''^((hf)://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(@[A-Za-z0-9_][-A-Za-z0-9_./]*)?|(pvc)://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f\x7f]*)?|(file):///[^\x00-\x1f\x7f]*|(s3|gs|az)://[a-z0-9][-a-z0-9_.]*(/[^\x00-\x1f\x7f]*)?)$'')
                || self.model.uri.matches(r''^pvc://[^/]{254}''))'
              message: 'InvalidField: model.uri has no known form. Use hf://owner/name[@revision], pvc://claim/path,
                s3://bucket/prefix (or gs:// or az://) or file:///absolute/path.'
              fieldPath: .model.uri
            - rule: '!(self.model.uri.matches(r''/[.][.](/|$)''))'
              message: 'InvalidField: model.uri has a ''..'' segment, which could lead out of its PVC. Give the
                path from the top.'
              fieldPath: .model.uri
            - rule: '!(has(self.model.configUri) && (!self.model.configUri.matches(r''^((hf)://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(@[A-Za-z0-9_][-A-Za-z0-9_./]*)?|(pvc)://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f\x7f]*)?|(file):///[^\x00-\x1f\x7f]*|(s3|gs|az)://[a-z0-9][-a-z0-9_.]*(/[^\x00-\x1f\x7f]*)?)$'')
                || self.model.configUri.matches(r''^pvc://[^/]{254}'')))'
              message: 'InvalidField: model.configUri has no known form. Use hf://owner/name[@revision], pvc://claim/path,
                s3://bucket/prefix (or gs:// or az://) or file:///absolute/path.'
              fieldPath: .model.configUri
            - rule: '!(has(self.model.configUri) && (self.model.configUri.matches(r''/[.][.](/|$)'')))'
              message: 'InvalidField: model.configUri has a ''..'' segment, which could lead out of its PVC. Give
                the path from the top.'
              fieldPath: .model.configUri
            - rule: '!(has(self.model.components) && self.model.components.exists(k, has(self.model.components[k].uri)
                && (!self.model.components[k].uri.matches(r''^((hf)://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(@[A-Za-z0-9_][-A-Za-z0-9_./]*)?|(pvc)://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f\x7f]*)?|(file):///[^\x00-\x1f\x7f]*|(s3|gs|az)://[a-z0-9][-a-z0-9_.]*(/[^\x00-\x1f\x7f]*)?)$'')
                || self.model.components[k].uri.matches(r''^pvc://[^/]{254}''))))'
              message: 'InvalidField: a uri in model.components has no known form. Use hf://owner/name[@revision],
                pvc://claim/path, s3://bucket/prefix (or gs:// or az://) or file:///absolute/path.'
              fieldPath: .model.components
            - rule: '!(has(self.model.components) && self.model.components.exists(k, has(self.model.components[k].uri)
                && (self.model.components[k].uri.matches(r''/[.][.](/|$)''))))'
              message: 'InvalidField: a uri in model.components has a ''..'' segment, which could lead out of its
                PVC. Give the path from the top.'
              fieldPath: .model.components
            - rule: '!(has(self.model.weightName) && !has(self.model.configUri))'
              message: 'InvalidField: model.weightName picks a checkpoint in one file, which has no configs or tokenizers.
                Set model.configUri to a diffusers pipeline of its kind. For a file with only the transformer, use
                model.components.transformer.'
              fieldPath: .model.weightName
            - rule: '!(has(self.model.components) && self.model.components.exists(k, has(self.model.components[k].weightName)
                && !has(self.model.components[k].uri)))'
              message: 'InvalidField: an entry of model.components has a weightName and no uri. Set its uri to the
                repository or folder that holds the file.'
              fieldPath: .model.components
            - rule: '!(has(self.model.loraFolder) && (!self.model.loraFolder.matches(r''^((hf)://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(@[A-Za-z0-9_][-A-Za-z0-9_./]*)?|(pvc)://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f\x7f]*)?|(file):///[^\x00-\x1f\x7f]*|(s3|gs|az)://[a-z0-9][-a-z0-9_.]*(/[^\x00-\x1f\x7f]*)?)$'')
                || self.model.loraFolder.matches(r''^pvc://[^/]{254}'')))'
              message: 'InvalidField: model.loraFolder has no known form. Use hf://owner/name[@revision], pvc://claim/path,
                s3://bucket/prefix (or gs:// or az://) or file:///absolute/path.'
              fieldPath: .model.loraFolder
            - rule: '!(has(self.model.loraFolder) && (self.model.loraFolder.matches(r''/[.][.](/|$)'')))'
              message: 'InvalidField: model.loraFolder has a ''..'' segment, which could lead out of its PVC. Give
                the path from the top.'
              fieldPath: .model.loraFolder
            - rule: '!(has(self.model.loras) && self.model.loras.exists(m, !m.uri.matches(r''^((hf)://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(@[A-Za-z0-9_][-A-Za-z0-9_./]*)?|(pvc)://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f\x7f]*)?|(file):///[^\x00-\x1f\x7f]*|(s3|gs|az)://[a-z0-9][-a-z0-9_.]*(/[^\x00-\x1f\x7f]*)?)$'')
                || m.uri.matches(r''^pvc://[^/]{254}'')))'
              message: 'InvalidField: a uri in model.loras has no known form. Use hf://owner/name[@revision], pvc://claim/path,
                s3://bucket/prefix (or gs:// or az://) or file:///absolute/path.'
              fieldPath: .model.loras
            - rule: '!(has(self.model.loras) && self.model.loras.exists(m, m.uri.matches(r''/[.][.](/|$)'')))'
              message: 'InvalidField: a uri in model.loras has a ''..'' segment, which could lead out of its PVC.
                Give the path from the top.'
              fieldPath: .model.loras
            - rule: (oldSelf.?model.hasValue() && has(self.model) && self.model == oldSelf.value().model) || !(has(self.model.loras)
                && !self.model.loras.all(a, self.model.loras.exists_one(b, a.name == b.name)))
              message: 'InvalidField: two of model.loras have the same name. Rename one.'
              fieldPath: .model.loras
              optionalOldSelf: true
            - rule: '!(has(self.model.components) && !self.model.components.all(k, k.matches(''^[A-Za-z0-9_]{1,63}$'')))'
              message: 'InvalidField: a key of model.components is not 1 to 63 letters, digits and ''_''. Use a
                name from the pipeline''s model_index.json, such as text_encoder_2.'
              fieldPath: .model.components
            - rule: '!(self.?serving.?jobStore.?uri.hasValue() && (!self.serving.jobStore.uri.matches(r''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f\x7f]*)?|s3://[a-z0-9][-a-z0-9_.]*(/[^\x00-\x1f\x7f]*)?)$'')
                || self.serving.jobStore.uri.matches(r''^pvc://[^/]{254}|/[.][.](/|$)'')))'
              message: 'InvalidField: serving.jobStore.uri must be pvc://claim/path or s3://bucket/prefix, with
                no ''..'' segment.'
              fieldPath: .serving.jobStore.uri
            - rule: '!(self.?serving.?jobStore.?credentialsSecretRef.hasValue() && has(self.model.credentialsSecretRef)
                && self.serving.jobStore.credentialsSecretRef.name != self.model.credentialsSecretRef.name)'
              message: 'InvalidField: serving.jobStore.credentialsSecretRef and model.credentialsSecretRef name
                different Secrets, and a worker has only one set of variables. Name one Secret, whose user may read
                the model and write jobs.'
              fieldPath: .serving.jobStore.credentialsSecretRef
            - rule: '!(self.?accelerator.?linkRate.hasValue() && self.?accelerator.?type.orValue(''cuda'') != ''emulated'')'
              message: 'InvalidField: accelerator.linkRate sets the speed of an emulated link. Remove it, or use
                accelerator.type: emulated.'
              fieldPath: .accelerator.linkRate
            - rule: '!(self.?accelerator.?deviceMemory.hasValue() && self.?accelerator.?type.orValue(''cuda'') !=
                ''emulated'')'
              message: 'InvalidField: accelerator.deviceMemory sets the size of an emulated device. To use less
                of a real one, set accelerator.memoryBudget.'
              fieldPath: .accelerator.deviceMemory
            - rule: '!(self.?accelerator.?memoryBudget.hasValue() && self.?accelerator.?type.orValue(''cuda'') ==
                ''cpu'')'
              message: 'InvalidField: accelerator.memoryBudget limits a device''s memory, and cpu has none. Use
                resources.limits.memory.'
              fieldPath: .accelerator.memoryBudget
            - rule: '!(self.?rollout.?maxUnavailable.orValue(1) == 0 && self.?rollout.?maxSurge.orValue(0) == 0)'
              message: 'InvalidField: rollout.maxUnavailable and rollout.maxSurge are both 0, so no pod could be
                replaced. Raise one.'
              fieldPath: .rollout.maxUnavailable
            - rule: '!(self.?autoscaling.?minReplicas.orValue(1) == 0 && !self.?gateway.?expose.orValue(false))'
              message: 'ScaleToZeroNeedsGateway: autoscaling.minReplicas is 0 and gateway.expose is not set, so
                no request could wake the model. Set gateway.expose: true, or minReplicas: 1.'
              fieldPath: .autoscaling.minReplicas
            - rule: '!(self.?autoscaling.?maxReplicas.hasValue() && self.autoscaling.maxReplicas < self.?autoscaling.?minReplicas.orValue(1))'
              message: 'InvalidField: autoscaling.maxReplicas is below minReplicas. Raise it, or remove it.'
              fieldPath: .autoscaling.maxReplicas
            - rule: '(oldSelf.?resources.hasValue() && has(self.resources) && self.resources == oldSelf.value().resources)
                || !(!has(self.podTemplate) && self.?resources.?limits.?memory.hasValue() && (type(self.resources.limits.memory)
                == int ? quantity(''0'').add(int(self.resources.limits.memory)) : quantity(self.resources.limits.memory)).isGreaterThan(quantity(''0''))
                && (type(self.resources.limits.memory) == int ? quantity(''0'').add(int(self.resources.limits.memory))
                : quantity(self.resources.limits.memory)).isLessThan(quantity(''1Mi'')))'
              message: 'InvalidField: resources.limits.memory is below 1Mi, so no container could start. In a quantity,
                m means a thousandth and no suffix means bytes. Write Mi or Gi, as in 512Mi.'
              fieldPath: .resources.limits.memory
              optionalOldSelf: true
            - rule: '(oldSelf.?resources.hasValue() && has(self.resources) && self.resources == oldSelf.value().resources)
                || !(!has(self.podTemplate) && self.?resources.?requests.?cpu.hasValue() && self.?resources.?limits.?cpu.hasValue()
                && (type(self.resources.requests.cpu) == int ? quantity(''0'').add(int(self.resources.requests.cpu))
                : quantity(self.resources.requests.cpu)).isGreaterThan((type(self.resources.limits.cpu) == int ?
                quantity(''0'').add(int(self.resources.limits.cpu)) : quantity(self.resources.limits.cpu))))'
              message: 'InvalidField: resources.requests.cpu is above resources.limits.cpu, so Kubernetes would
                refuse the pod. Lower the request, or raise the limit.'
              fieldPath: .resources.requests
              optionalOldSelf: true
            - rule: '(oldSelf.?resources.hasValue() && has(self.resources) && self.resources == oldSelf.value().resources)
                || !(!has(self.podTemplate) && self.?resources.?requests.?memory.hasValue() && self.?resources.?limits.?memory.hasValue()
                && (type(self.resources.requests.memory) == int ? quantity(''0'').add(int(self.resources.requests.memory))
                : quantity(self.resources.requests.memory)).isGreaterThan((type(self.resources.limits.memory) ==
                int ? quantity(''0'').add(int(self.resources.limits.memory)) : quantity(self.resources.limits.memory))))'
              message: 'InvalidField: resources.requests.memory is above resources.limits.memory, so Kubernetes
                would refuse the pod. Lower the request, or raise the limit.'
              fieldPath: .resources.requests
              optionalOldSelf: true
            - rule: '(oldSelf.?resources.hasValue() && has(self.resources) && self.resources == oldSelf.value().resources)
                || !(!has(self.podTemplate) && self.?resources.?requests.?ephemeral__dash__storage.hasValue() &&
                self.?resources.?limits.?ephemeral__dash__storage.hasValue() && (type(self.resources.requests.ephemeral__dash__storage)
                == int ? quantity(''0'').add(int(self.resources.requests.ephemeral__dash__storage)) : quantity(self.resources.requests.ephemeral__dash__storage)).isGreaterThan((type(self.resources.limits.ephemeral__dash__storage)
                == int ? quantity(''0'').add(int(self.resources.limits.ephemeral__dash__storage)) : quantity(self.resources.limits.ephemeral__dash__storage))))'
              message: 'InvalidField: resources.requests.ephemeral-storage is above resources.limits.ephemeral-storage,
                so Kubernetes would refuse the pod. Lower the request, or raise the limit.'
              fieldPath: .resources.requests
              optionalOldSelf: true
          status:
            description: What really runs, and why that differs from what was asked.
            properties:
              observedGeneration:
                description: The generation that this status describes.
                type: integer
              replicas:
                description: Worker pods that exist and are not ending.
                type: integer
              readyReplicas:
                description: Worker pods that serve.
                type: integer
              readyGeneration:
                type: integer
                description: The last generation that was Ready with workers.
              readyTemplateHash:
                maxLength: 253
                type: string
                description: The hash of that generation's pod template.
              desiredReplicas:
                type: integer
                description: Worker pods that the spec asks for, or that autoscaling has chosen.
              readySummary:
                maxLength: 253
                type: string
                description: Ready and desired workers, such as 0/1.
              selector:
                maxLength: 253
                type: string
                description: The label selector of the worker pods.
              url:
                maxLength: 253
                type: string
                description: The Service's address within the cluster.
              pool:
                maxLength: 253
                type: string
                description: 'For a member: the pool whose workers serve it.'
              warm:
                items:
                  properties:
                    pod:
                      description: The pod's name.
                      maxLength: 253
                      type: string
                    tier:
                      description: 'device: some or all of its weights are on the GPU. host: they are in host memory.'
                      enum:
                      - device
                      - host
                      type: string
                  required:
                  - pod
                  - tier
                  type: object
                maxItems: 16
                type: array
                description: 'For a member: the workers that hold it in memory. The others would load it from disk.'
              formerPlaces:
                items:
                  properties:
                    pool:
                      maxLength: 253
                      type: string
                      description: 'The pool that it has left. Absent: its own pods.'
                    url:
                      description: The address of that place's job server within the cluster.
                      maxLength: 253
                      type: string
                    since:
                      description: When it left.
                      format: date-time
                      maxLength: 40
                      type: string
                    runsModel:
                      description: Whether the workers there keep the model, to finish its jobs.
                      type: boolean
                    jobs:
                      type: integer
                      description: Its jobs there, as that job server last counted them.
                    unfinishedJobs:
                      type: integer
                      description: Those of them that are queued or running.
                  required:
                  - url
                  - since
                  type: object
                maxItems: 65
                type: array
                description: The places that it has moved from, for as long as they hold any of its video jobs.
              autoscaling:
                properties:
                  minReplicas:
                    description: The fewest workers. With 0, a request to the gateway wakes the model.
                    maximum: 10000
                    minimum: 0
                    type: integer
                  maxReplicas:
                    maximum: 10000
                    minimum: 1
                    type: integer
                    description: 'The most workers. Absent: minReplicas, and at least 1.'
                  targetConcurrency:
                    maximum: 10000
                    minimum: 1
                    type: integer
                    description: 'Running and waiting requests for each worker. Absent: as many as a worker runs
                      at once.'
                  idleSeconds:
                    description: A worker is removed once it has not been needed for this long.
                    maximum: 604800
                    minimum: 1
                    type: integer
                type: object
                description: The bounds of its own workers. They stay in effect while it waits to join a pool.
              policy:
                properties:
                  strategy:
                    description: The offload strategy that the spec resolves to.
                    enum:
                    - none
                    - model_level
                    - layer_wise
                    - distributed_layer_wise
                    - auto
                    type: string
                  components:
                    description: What is offloaded, or with auto what may be.
                    items:
                      enum:
                      - dit
                      - text_encoder
                      type: string
                    maxItems: 2
                    type: array
                  allgather:
                    description: What is transferred by AllGather.
                    items:
                      enum:
                      - dit
                      - text_encoder
                      type: string
                    maxItems: 2
                    type: array
                  residentLayers:
                    description: Blocks of each DiT that are asked to stay on the device.
                    type: integer
                  pinMemory:
                    description: Whether the host copy is asked to be pinned.
                    type: boolean
                required:
                - strategy
                type: object
                description: What the last valid spec resolves to.
              keyCheckerReady:
                type: boolean
                description: Whether the job server is ready to check API keys, for an exposed resource that has
                  a key and may have no worker.
              jobServerReady:
                type: boolean
                description: Whether the job server's pod is ready, for a resource that has one.
              makesVideos:
                type: boolean
                description: Whether the model makes videos, once a preflight or a worker has said so.
              mayServe:
                type: boolean
                description: Whether a worker serves or may start with nobody's help, as during a rollback. The
                  gateway then holds requests even if the resource is Stalled.
              startFailure:
                properties:
                  reason:
                    description: A code from the catalogue.
                    maxLength: 63
                    pattern: ^[A-Z][A-Za-z0-9]*$
                    type: string
                  component:
                    maxLength: 253
                    type: string
                    description: The pipeline component that it concerns.
                  message:
                    description: The facts.
                    maxLength: 1024
                    type: string
                  hint:
                    description: What to change.
                    maxLength: 1024
                    type: string
                  templateHash:
                    description: The hash of that pod template.
                    maxLength: 253
                    type: string
                required:
                - reason
                - templateHash
                type: object
                description: Why no worker could start. It stays if autoscaling then frees the model's GPU.
              yielded:
                maxLength: 1024
                type: string
                description: Set once an idle worker has been removed early, for another model that needed its device.
                  It stays until the number of workers rises again.
              modelCard:
                maxLength: 16384
                type: string
                description: A worker's last entry of /v1/models, as JSON. The gateway serves it while the model
                  sleeps.
              modelCardHash:
                maxLength: 253
                type: string
                description: A hash of the model that modelCard describes.
              resources:
                items:
                  properties:
                    name:
                      description: memory, ephemeral-storage, or shared-memory for /dev/shm.
                      maxLength: 253
                      type: string
                    planned:
                      description: What the preflight planned. The memory includes /dev/shm.
                      maxLength: 253
                      type: string
                    requested:
                      description: What each pod requests. For /dev/shm, the size of its volume.
                      maxLength: 253
                      type: string
                    source:
                      description: Who set the request. user means resources, podTemplate or the chart's values.
                      enum:
                      - preflight
                      - user
                      type: string
                  required:
                  - name
                  - planned
                  - requested
                  - source
                  type: object
                maxItems: 8
                type: array
                description: The pods' sizes, if resources.auto is in effect.
              fallbackReasons:
                description: Every fallback, grouped over pods and sorted.
                items:
                  properties:
                    reason:
                      description: A code from the catalogue.
                      maxLength: 63
                      pattern: ^[A-Z][A-Za-z0-9]*$
                      type: string
                    component:
                      maxLength: 253
                      type: string
                      description: The pipeline component that it concerns.
                    message:
                      description: The facts.
                      maxLength: 1024
                      type: string
                    hint:
                      description: What to change.
                      maxLength: 1024
                      type: string
                    pods:
                      description: How many serving pods report it.
                      type: integer
                  required:
                  - reason
                  - pods
                  type: object
                maxItems: 16
                type: array
              workers:
                description: Worker pods, troubled ones first.
                items:
                  properties:
                    pod:
                      description: The pod's name.
                      maxLength: 253
                      type: string
                    node:
                      maxLength: 253
                      type: string
                      description: The node that it runs on.
                    ready:
                      description: Whether it takes requests.
                      type: boolean
                    stage:
                      description: Pending, Starting, Fetching, Planning, Loading, WarmingUp, Serving or Failed.
                      maxLength: 63
                      pattern: ^[A-Z][A-Za-z0-9]*$
                      type: string
                    backend:
                      maxLength: 253
                      type: string
                      description: The offload strategy really enabled.
                    platform:
                      maxLength: 253
                      type: string
                      description: The platform really used.
                    revision:
                      maxLength: 253
                      type: string
                      description: The commit of an hf:// model.
                    residentBlocks:
                      type: integer
                      description: 'The blocks kept on the device under a memory budget or offload.mode: auto.'
                    choice:
                      maxLength: 1024
                      type: string
                      description: 'With offload.mode: auto, what it chose and why.'
                    compression:
                      maxLength: 1024
                      type: string
                      description: How far its offloaded bfloat16 blocks are compressed, or why they are not.
                    measurements:
                      maxLength: 253
                      type: string
                      description: measured if its start ran the largest request, or reused if the cache had the
                        result.
                    compilation:
                      maxLength: 1024
                      type: string
                      description: Whether its DiTs' blocks are compiled, and why.
                    sampling:
                      maxLength: 1024
                      type: string
                      description: The sampling settings that a single file's marks or a known model gave.
                    separatePasses:
                      maxLength: 1024
                      type: string
                      description: Why a step's guidance passes do not share each block's copy to the GPU.
                    advice:
                      properties:
                        reason:
                          description: A code from the catalogue.
                          maxLength: 63
                          pattern: ^[A-Z][A-Za-z0-9]*$
                          type: string
                        component:
                          maxLength: 253
                          type: string
                          description: The pipeline component that it concerns.
                        message:
                          description: The facts.
                          maxLength: 1024
                          type: string
                        hint:
                          description: What to change.
                          maxLength: 1024
                          type: string
                      required:
                      - reason
                      type: object
                      description: Why its recent requests were slow, and the setting that would help.
                    liveError:
                      properties:
                        reason:
                          description: A code from the catalogue.
                          maxLength: 63
                          pattern: ^[A-Z][A-Za-z0-9]*$
                          type: string
                        component:
                          maxLength: 253
                          type: string
                          description: The pipeline component that it concerns.
                        message:
                          description: The facts.
                          maxLength: 1024
                          type: string
                        hint:
                          description: What to change.
                          maxLength: 1024
                          type: string
                      required:
                      - reason
                      type: object
                      description: Why it could not take up a live change. It serves as it did before that.
                    reason:
                      maxLength: 63
                      pattern: ^[A-Z][A-Za-z0-9]*$
                      type: string
                      description: Why it is not ready.
                    restarts:
                      description: How often the pod's containers have restarted.
                      type: integer
                    lastFailure:
                      properties:
                        reason:
                          description: A code from the catalogue.
                          maxLength: 63
                          pattern: ^[A-Z][A-Za-z0-9]*$
                          type: string
                        component:
                          maxLength: 253
                          type: string
                          description: The pipeline component that it concerns.
                        message:
                          description: The facts.
                          maxLength: 1024
                          type: string
                        hint:
                          description: What to change.
                          maxLength: 1024
                          type: string
                      required:
                      - reason
                      type: object
                      description: Why a container of the pod last ended. It stays after the worker has recovered.
                    lastFailureTime:
                      maxLength: 40
                      type: string
                      description: When that container ended. It is set once the worker is ready again.
                      format: date-time
                  required:
                  - pod
                  - ready
                  - stage
                  type: object
                maxItems: 16
                type: array
              conditions:
                description: Ready, Available, Reconciling, Stalled and Fallback.
                items:
                  properties:
                    type:
                      description: 'Ready: this generation is fully rolled out. Available: at least one worker serves.
                        Reconciling: work is under way. Stalled: a person must act. Fallback: a worker serves in
                        another way than asked.'
                      maxLength: 63
                      pattern: ^[A-Z][A-Za-z0-9]*$
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: A code from the catalogue.
                      maxLength: 63
                      pattern: ^[A-Z][A-Za-z0-9]*$
                      type: string
                    message:
                      description: The facts, and what to change.
                      maxLength: 1024
                      type: string
                    observedGeneration:
                      description: The generation that it was derived from.
                      type: integer
                    lastTransitionTime:
                      description: When status last changed.
                      format: date-time
                      maxLength: 40
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                maxItems: 8
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
            default:
              observedGeneration: -1
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')
          message: 'InvalidName: metadata.name also names a Service, so it has at most 63 lower-case letters, digits
            and ''-'', starts with a letter and does not end with ''-''. Rename it: flux-1-dev, say, for flux.1-dev.'
