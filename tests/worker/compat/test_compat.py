"""The private names of other libraries that the worker uses: each exists, and only compat/ touches them."""

import ast
import pkgutil
import runpy

import pytest

from diffusion_worker.compat import (
    cache_dit_compat,
    diffusers_compat,
    torch_compat,
    transformers_compat,
    ulysses,
)
from tests.support import ROOT

WORKER = ROOT / "worker/diffusion_worker"
# Every start needs these.
ALWAYS = [
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "torch.utils._python_dispatch:_push_mode",
    "torch.utils._python_dispatch:_pop_mode",
    "torch.overrides:_get_current_function_mode_stack",
    "torch.overrides:_push_mode",
    "torch.overrides:_pop_mode",
    "torch:Tensor._version",
    "torch.utils._pytree:tree_leaves",
    "torch.utils._pytree:tree_map_only",
    "torch._C:_disabled_torch_function_impl",
    "torch:Tensor._make_wrapper_subclass",
    "torch.autograd.profiler:_is_profiler_enabled",
    "torch:ops.aten.detach.default._schema",
    "torch:ops.aten._to_copy",
    "torch:ops.aten._unsafe_view",
    "torch:ops.aten._reshape_alias",
    "torch.nn:Module._apply",
    "torch.distributed:ProcessGroup._device_types",
    "torch.distributed:ProcessGroup._get_backend",
    "torch._C._distributed_c10d:Backend._get_sequence_number_for_group",
    "diffusers.models.model_loading_utils:_fetch_remapped_cls_from_config",
    "diffusers.models.modeling_utils:LegacyModelMixin",
    "diffusers.pipelines.pipeline_loading_utils:simple_get_class_obj",
    "diffusers.models.attention_dispatch:_AttentionBackendRegistry._backends",
    "diffusers:DiffusionPipeline._get_signature_keys",
    "diffusers:DiffusionPipeline._optional_components",
    "diffusers:FluxAutoBlocks._workflow_map",
    "diffusers:QwenImagePipeline._get_qwen_prompt_embeds",
    "diffusers:StableDiffusionInstructPix2PixPipeline._encode_prompt",
    "diffusers:StableDiffusionXLInpaintPipeline._encode_vae_image",
    "diffusers:PixArtSigmaPipeline._clean_caption",
    "diffusers.modular_pipelines.echo.encoders:_encode_audio",
    "diffusers:ModelMixin._fix_state_dict_keys_on_load",
    "diffusers:ModelMixin._keep_in_fp32_modules",
    "transformers.conversion_mapping:get_model_conversion_mapping",
    "transformers.core_model_loading:WeightRenaming",
    "transformers.core_model_loading:WeightConverter",
    "transformers.core_model_loading:dot_natural_key",
    "transformers.core_model_loading:rename_source_key",
    "transformers:PreTrainedConfig._attn_implementation",
    "transformers:PreTrainedTokenizerBase._encode_plus",
    "transformers:PreTrainedModel._get_dtype_plan",
    "transformers:PreTrainedModel._keep_in_fp32_modules",
    "transformers:PreTrainedModel._keep_in_fp32_modules_strict",
    "transformers:PreTrainedModel._keys_to_ignore_on_load_missing",
]
# Only a single file, compilation, an attention backend, several ranks or a step cache needs these.
OPTIONAL = [
    "diffusers.loaders.single_file_model:SINGLE_FILE_LOADABLE_CLASSES",
    "diffusers.loaders.single_file_utils:convert_open_clip_checkpoint",
    "diffusers.quantizers.gguf.utils:dequantize_functions",
    "torch._dynamo.config:recompile_limit",
    "torch._dynamo.config:accumulated_recompile_limit",
    "torch._dynamo.config:specialize_float",
    "torch._dynamo:run",
    "torch:_C._dynamo.eval_frame._set_lru_cache",
    "torch.compiler:_is_compiling_flag",
    "torch._inductor.compile_fx:compile_fx",
    "torch._inductor.config:compile_threads",
    "torch._inductor.graph:GraphLowering.run",
    "torch._inductor.graph:GraphLowering.codegen",
    "torch._inductor.async_compile:get_compile_threads",
    "torch._inductor.async_compile:shutdown_compile_workers",
    "torch._inductor.async_compile:AsyncCompile.triton",
    "torch._inductor.async_compile:AsyncCompile.cpp_pybinding",
    "torch._inductor.async_compile:AsyncCompile.wait",
    "torch._dynamo.exc:TorchDynamoException",
    "torch._dynamo.utils:counters",
    "torch.fx.experimental._config:use_duck_shape",
    "diffusers.models.attention_dispatch:AttentionBackendName",
    "diffusers.models.attention_dispatch:_check_attention_backend_requirements",
    "diffusers.models.transformers.transformer_flux:FluxAttnProcessor._attention_backend",
    "diffusers:FluxTransformer2DModel._tp_plan",
    "diffusers.hooks.tensor_parallel:resolve_tp_shard_specs",
    "diffusers:FluxTransformer2DModel._cp_plan",
    "diffusers:ContextParallelConfig._ulysses_mesh",
    "diffusers.hooks.context_parallel:EquipartitionSharder.unshard",
    "diffusers.hooks.context_parallel:PartitionAnythingSharder.shard_anything",
    "diffusers.hooks.context_parallel:_get_submodule_by_name",
    "diffusers.models._modeling_parallel:gather_size_by_comm",
    "diffusers.models.attention_dispatch:_templated_context_parallel_attention",
    "diffusers.models.attention_dispatch:_wait_tensor",
    "diffusers.models.transformers.transformer_flux:FluxAttnProcessor._parallel_config",
    "diffusers.hooks.first_block_cache:FBCHeadBlockHook._should_compute_remaining_blocks",
    "diffusers.hooks._common:_ALL_TRANSFORMER_BLOCK_IDENTIFIERS",
    "diffusers.hooks._helpers:TransformerBlockRegistry",
    "diffusers.hooks.hooks:CacheContext",
    "diffusers.hooks.hooks:_set_cache_context",
    "diffusers.hooks.mag_cache:FLUX_MAG_RATIOS",
    "diffusers.hooks.mag_cache:nearest_interp",
    "cache_dit.caching.block_adapters:BlockAdapter.normalize",
    "cache_dit.caching.block_adapters:BlockAdapterRegister._adapters",
    "cache_dit.caching.block_adapters:FakeDiffusionPipeline",
    "cache_dit.caching.cache_adapters:CachedAdapter.apply",
    "cache_dit.caching.cache_blocks.pattern_base:CachedBlocks_Pattern_Base._is_parallelized",
]
# Only instances have these.
ON_A_MODEL = [
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_internal_dict",
    "_diffusers_hook",
]
ON_A_STATE_MANAGER = ["_context", "_state_cache"]
ON_A_MODULAR_PIPELINE = ["_blocks"]
# The standard library's own names that start with an underscore, and are public all the same.
STANDARD = {"_asdict", "_fields", "_replace", "_exit"}


def private_names(path):
    """The names with a leading underscore that a file imports, or reads from anything but itself."""
    tree = ast.parse(path.read_text())
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    names = {node.attr for node in attributes}
    own = {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls", "super()")}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom | ast.Import):
            paths = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            names.update(part for dotted in paths for part in dotted.split("."))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr"):
            names.update(name.value for name in node.args[1:2] if isinstance(name, ast.Constant))
    return {name for name in names - own - STANDARD if name.startswith("_") and not name.endswith("__")}


@pytest.mark.parametrize("name", ALWAYS + OPTIONAL)
def test_the_installed_library_has_the_name(name):
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    assert hasattr(pkgutil.resolve_name(f"{module}:{owner}"), attribute)


@pytest.mark.parametrize("name", ON_A_MODEL)
def test_a_model_with_hooks_has_the_attribute(name):
    import diffusers

    model = diffusers.T2IAdapter(channels=[4], num_res_blocks=1)
    diffusers.hooks.HookRegistry.check_if_exists_or_initialize(model)
    assert name in vars(model)


def test_a_modular_pipeline_has_the_attributes():
    import diffusers

    assert set(ON_A_MODULAR_PIPELINE) <= set(vars(diffusers.FluxModularPipeline()))


def test_a_step_caches_state_manager_has_the_attributes():
    from diffusers.hooks.hooks import StateManager

    assert set(ON_A_STATE_MANAGER) <= set(vars(StateManager(object)))


@pytest.mark.parametrize(
    "module", [cache_dit_compat, diffusers_compat, torch_compat, transformers_compat, ulysses]
)
def test_these_lists_hold_every_private_name_that_is_used(module):
    names = ALWAYS + OPTIONAL + ON_A_MODEL + ON_A_STATE_MANAGER + ON_A_MODULAR_PIPELINE
    listed = {part for name in names for part in name.replace(":", ".").split(".")}
    used = private_names(WORKER / "compat" / f"{module.__name__.rpartition('.')[2]}.py")
    assert used and used <= listed


def test_no_other_module_uses_a_private_name():
    others = [path for path in WORKER.rglob("*.py") if path.parent.name != "compat"]
    assert {path.name: names for path in others if (names := private_names(path))} == {}


@pytest.mark.parametrize("module", [diffusers_compat, torch_compat, ulysses])
def test_a_name_that_only_a_feature_needs_may_be_missing(module, monkeypatch):
    for name in OPTIONAL:
        holder, _, attribute = name.partition(":")
        if "." not in attribute and "config" not in holder:
            monkeypatch.delattr(pkgutil.resolve_name(holder), attribute)
    assert runpy.run_path(module.__file__)["__doc__"] == module.__doc__
