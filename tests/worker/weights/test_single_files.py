"""Components and checkpoints in one file give what diffusers' `from_single_file` gives, or are refused."""

import json
import os
import shutil
from dataclasses import replace

import diffusers as d
import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from diffusion_worker.config import WorkerConfig
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.pipelines.pipeline_info import inspect_pipeline
from diffusion_worker.planner import preflight
from diffusion_worker.rank.store_identity import open_store
from diffusion_worker.sources import fetcher, headers
from diffusion_worker.sources.base import Folders
from diffusion_worker.sources.model_files import ModelFiles, WeightsLocation
from diffusion_worker.weights.host.flat_buffer import FlatBuffer
from diffusion_worker.weights.host.store import HostStore
from diffusion_worker.weights.single_file.recipes import record
from tests import single_files as forms
from tests.worker.harness import (
    BOTH,
    arguments_of,
    component,
    config_for,
    difference,
    generate,
    load_plain,
    plain,
    reasons,
    spec_for,
    started,
)
from tests.worker.weights.replacements import (
    DAMAGE,
    DIT,
    GGUF,
    LAYER,
    MODULE,
    checked,
    configs_of,
    refusal,
    replacing,
    saved_as,
    stable_diffusion,
    with_transformer,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def flux2(saved):
    """The base, and a fine-tune of its transformer in the original layout."""
    dit = d.Flux2Transformer2DModel.from_pretrained(saved("flux2") / "transformer")
    torch.manual_seed(1)
    tensors = {key: t + 0.1 * torch.randn_like(t) for key, t in forms.original_flux2(dit).items()}
    return saved("flux2"), tensors


@pytest.fixture(scope="module")
def flux_gguf(saved, tmp_path_factory):
    return forms.save_gguf(load_file(saved("flux") / DIT), tmp_path_factory.mktemp("gguf") / "flux-Q4_0.gguf")


# One component


@pytest.mark.parametrize(("prefix", "offload"), [("", LAYER), (forms.COMFY, MODULE)])
def test_a_transformer_in_its_original_layout_streams_from_the_file(flux2, tmp_path, prefix, offload):
    base, tensors = flux2
    file = saved_as(forms.prefixed(prefix, tensors), tmp_path / "tune.safetensors")
    with started(base, model=replacing(transformer=file), offload=offload) as worker:
        assert difference(generate(worker), plain(with_transformer(base, dict(tensors)))) < 1e-5
        assert component(worker, "transformer").backing == "checkpoint_mmap"
        assert reasons(worker) == []


@pytest.mark.parametrize(("kind", "offload", "most"), [(forms.Q4, LAYER, 0.16), (forms.Q8, MODULE, 0.3)])
def test_a_gguf_transformer_stays_quantised(flux2, tmp_path, kind, offload, most):
    base, tensors = flux2
    file = forms.save_gguf(tensors, tmp_path / "tune.gguf", kind)
    with started(base, model=replacing(transformer=file), offload=offload) as worker:
        assert difference(generate(worker), plain(with_transformer(base, file, **GGUF))) < 1e-5
        dit = component(worker, "transformer")
    assert dit.weight_bytes < most * sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("scale_name", [None, "scale_weight", "weight_scale"])
def test_an_fp8_transformer_stays_fp8_and_its_scales_are_applied(flux2, tmp_path, scale_name):
    base, tensors = flux2
    if scale_name:
        stored, values = forms.scaled_fp8(tensors, scale_name, by_row=scale_name == "weight_scale")
        stored |= {"scaled_fp8": torch.zeros(2).to(torch.float8_e4m3fn), "img_in.scale_input": torch.ones(())}
    else:
        stored = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in tensors.items()}
        values = {key: tensor.float() for key, tensor in stored.items()}
    file = saved_as(forms.prefixed(forms.COMFY, stored), tmp_path / "fp8.safetensors")
    with started(base, model=replacing(transformer=file), offload=LAYER) as worker:
        assert difference(generate(worker), plain(with_transformer(base, values))) < 1e-5
        assert component(worker, "transformer").weight_bytes < 0.3 * sum(t.nbytes for t in tensors.values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.sample("bfloat16")
def test_a_model_that_casts_to_its_first_parameters_dtype_runs_from_fp8(saved, tmp_path, dtype):
    """Wan casts its timesteps to the dtype of its time embedder's first parameter."""
    base, arguments = saved("wan21"), arguments_of("wan21")
    stored = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in load_file(base / DIT).items()}
    images = []
    for name, tensors in {"fp8": stored, "plain": {key: t.float() for key, t in stored.items()}}.items():
        file = saved_as(tensors, tmp_path / f"{name}.safetensors")
        with started(base, model=replacing(dtype, transformer=file), offload=LAYER) as worker:
            images.append(generate(worker, arguments))
    assert difference(*images) < 1e-5


def test_a_vae_and_text_encoders_come_from_files(saved, tmp_path):
    theirs = load_plain(saved("flux"))
    for model in (theirs.vae, theirs.text_encoder):
        for weight in model.parameters():
            weight.data.mul_(0.9)
    t5 = load_file(saved("flux") / "text_encoder_2/model.safetensors")
    stored, values = forms.scaled_fp8(t5, "scale_weight")
    theirs.text_encoder_2.load_state_dict(values, strict=False)
    model = replacing(
        vae=saved_as(forms.original_vae(theirs.vae), tmp_path / "ae.safetensors"),
        text_encoder=saved_as(forms.original_clip(theirs.text_encoder), tmp_path / "clip_l.safetensors"),
        text_encoder_2=saved_as(stored, tmp_path / "t5_fp8.safetensors"),
    )
    with started(saved("flux"), model=model, offload=BOTH) as worker:
        assert difference(generate(worker), plain(theirs)) < 1e-5


def test_a_lora_applies_to_a_gguf_transformer(saved, flux_gguf, loras):
    theirs = with_transformer(saved("flux"), flux_gguf, d.FluxTransformer2DModel, **GGUF)
    without, lora = plain(theirs), loras[0][0]
    theirs.load_lora_weights(lora["uri"].removeprefix("file://"))
    model = replacing(transformer=flux_gguf) | {"loras": [lora]}
    checked(saved("flux"), model=model, offload=LAYER)
    with started(saved("flux"), model=model, offload=LAYER) as worker:
        assert difference(generate(worker, lora=("a", 1.0)), plain(theirs)) < 1e-5
        assert difference(generate(worker), without) < 1e-5


def test_a_plain_file_can_be_quantised_online(saved):
    base, fields = saved("flux"), {"offload": LAYER, "quantization": "int8"}
    with started(base, **fields) as worker:
        expected = generate(worker)
    with started(base, model=replacing(transformer=base / DIT), **fields) as worker:
        assert difference(generate(worker), expected) == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"quantization": "int8"},
        {"parallel": {"tensorParallelSize": 2}},
        {"parallel": {"dataParallelSize": 2, "useHsdp": True}},
    ],
)
def test_a_quantised_file_cannot_be_rewritten(saved, flux_gguf, fields):
    message = refusal(saved("flux"), model=replacing(transformer=flux_gguf), **fields)
    assert "flux-Q4_0.gguf is quantised as GGUF" in message


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_a_plan_from_headers_alone_is_what_the_worker_reports(flux2, tmp_path, suffix):
    (base, tensors), file = flux2, tmp_path / f"tune.{suffix}"
    forms.save_gguf(tensors, file) if suffix == "gguf" else save_file(
        forms.scaled_fp8(tensors, "scale_weight")[0], file
    )
    data, fields = file.read_bytes(), {"model": replacing("auto", transformer=file), "offload": LAYER}
    end = gguf.GGUFReader(file).data_offset if suffix == "gguf" else 8 + int.from_bytes(data[:8], "little")
    sparse = headers.write_sparse(
        tmp_path / "sparse" / file.name, len(data), lambda size: data[: min(size, end)]
    )
    files = ModelFiles(base, components={"transformer": WeightsLocation(sparse, headers_only=True)})
    planned = next(c for c in preflight.plan(config_for(base, **fields), files).components if c.role == "dit")
    with started(base, **fields) as worker:
        served = component(worker, "transformer")
    assert planned.dtype == "bfloat16"
    for field in ("dtype", "backing", "blocks", "weight_bytes", "non_block_bytes", "pinned_bytes"):
        assert getattr(planned, field) == getattr(served, field)


def test_a_converters_needless_copies_are_left_out():
    """diffusers' converter for FLUX.1 copies every attention weight, which would double the host's peak."""

    def convert(checkpoint):
        return {"q": torch.cat([checkpoint["qkv"].chunk(3)[0]])[:, :].clone(), "t": checkpoint["qkv"].T}

    recipes, qkv = record(convert, {"qkv": (6, 4)}), torch.randn(6, 4)
    assert recipes["q"].make(lambda _: qkv).data_ptr() == qkv.data_ptr()
    assert (recipes["q"].whole_rows, recipes["t"].whole_rows) == (True, False)


@pytest.mark.parametrize(
    "convert",
    [
        lambda weight: weight.T.reshape(3, 8),
        lambda weight: weight.T.contiguous().view(-1),
        lambda weight: weight.chunk(2, dim=1)[1].flatten(),
        lambda weight: torch.cat([weight[:, 1:]]).view(2, 9),
        lambda weight: weight.view(3, 2, 4).transpose(0, 1).reshape(6, 4),
    ],
    ids=["transposed", "made contiguous", "columns", "joined alone", "interleaved rows"],
)
def test_a_converter_can_reshape_a_tensor_that_is_not_contiguous(convert):
    weight = torch.arange(24.0).view(6, 4)
    recipe = record(lambda checkpoint: {"a": convert(checkpoint["w"])}, {"w": (6, 4)})["a"]
    assert torch.equal(recipe.make(lambda _: weight), convert(weight))
    assert not recipe.whole_rows


@pytest.mark.parametrize(
    "convert",
    [
        lambda weight: weight.T.contiguous().as_strided((2, 2), (6, 1)),
        lambda weight: weight.view(torch.int32),
    ],
    ids=["strides", "bits"],
)
def test_a_converter_that_reads_memory_directly_is_refused(convert):
    with pytest.raises(NotImplementedError, match="reads a tensor's memory directly"):
        record(lambda checkpoint: {"a": convert(checkpoint["w"])}, {"w": (6, 4)})


# A whole checkpoint


@pytest.fixture(scope="module")
def sd15(saved):
    return forms.whole_checkpoint(load_plain(saved(stable_diffusion)))


@pytest.fixture
def config(saved, tmp_path):
    return {"configUri": f"file://{configs_of(saved(stable_diffusion), tmp_path)}"}


def test_a_stable_diffusion_checkpoint_serves_without_the_configs_safety_checker(sd15, config, tmp_path):
    file, index = saved_as(sd15, tmp_path / "sd15.safetensors"), tmp_path / "configs/model_index.json"
    theirs = d.StableDiffusionPipeline.from_single_file(str(file), config=str(index.parent))
    named = '"stable_diffusion", "StableDiffusionSafetyChecker"'
    index.write_text(index.read_text().rstrip("}\n") + f', "safety_checker": [{named}]}}')
    with started(file, model=config, offload=BOTH) as worker:
        assert difference(generate(worker), plain(theirs)) < 1e-5


def test_an_sdxl_checkpoint_serves(saved, tmp_path):
    theirs = load_plain(saved("sdxl"))
    file = saved_as(forms.whole_checkpoint(theirs), tmp_path / "sdxl.safetensors")
    model = {"configUri": f"file://{configs_of(saved('sdxl'), tmp_path)}"}
    # `from_single_file` tells SDXL's encoders apart by their widths, which are equal in this small model.
    with started(file, model=model, offload=BOTH) as worker:
        assert difference(generate(worker), plain(theirs)) < 1e-5


def test_a_pickled_checkpoint_serves(saved, sd15, config, tmp_path):
    torch.save({"state_dict": sd15, "global_step": 3}, file := tmp_path / "sd15.ckpt")
    with started(file, model=config, offload=LAYER) as worker:
        assert difference(generate(worker), plain(load_plain(saved(stable_diffusion)))) < 1e-5
        assert reasons(worker) == [("NoSafetensors", "unet")]


def test_a_pickle_runs_no_code(sd15, config, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": sd15, "callback": MakesFolder()}, file := tmp_path / "sd15.ckpt")
    assert "sd15.ckpt cannot be used: it is not a pickle of tensors alone" in refusal(file, model=config)
    assert not (tmp_path / "ran").exists()


def test_a_component_that_the_checkpoint_lacks_needs_a_uri(saved, sd15, config, tmp_path):
    tensors = {key: tensor for key, tensor in sd15.items() if not key.startswith("first_stage_model.")}
    file = saved_as(tensors, tmp_path / "no-vae.safetensors")
    assert "holds no vae (AutoencoderKL). Set model.components.vae.uri" in refusal(file, model=config)
    checked(file, model=config | replacing(vae=saved(stable_diffusion) / "vae"))


# Files that are refused


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("form", ["safetensors", "gguf", "ckpt", "lora"])
def test_a_damaged_file_is_named_with_the_cause(saved, flux_gguf, tmp_path, form, cause):
    whole = flux_gguf if form == "gguf" else saved("flux") / DIT
    if form == "ckpt":
        torch.save(load_file(whole), whole := tmp_path / "whole.ckpt")
    (file := tmp_path / f"bad{whole.suffix}").write_bytes(DAMAGE[cause](whole.read_bytes()))
    model = (
        {"loras": [{"name": "a", "uri": f"file://{file}"}]} if form == "lora" else replacing(transformer=file)
    )
    message = refusal(saved("flux"), model=model)
    assert file.name in message
    assert cause in message


KEY = "transformer_blocks.1.attn.to_q"
FP8 = {f"{KEY}.weight": torch.zeros(32, 32).to(torch.float8_e4m3fn)}
MISFITS = {
    "have another shape": {f"{KEY}.weight": torch.zeros(64, 32)},
    "no place in the model": {"transformer_blocks.2.attn.to_q.weight": torch.zeros(32, 32)},
    "not as GGUF or fp8": {f"{KEY}.weight": torch.zeros(512, 1, dtype=torch.uint8)},
    "scale of an unknown kind": FP8 | {f"{KEY}.weight_scale_inv": torch.ones(1)},
    "one for each row": FP8 | {f"{KEY}.weight_scale": torch.ones(2, 2)},
}


@pytest.mark.parametrize("cause", MISFITS)
def test_a_file_that_would_give_a_wrong_image_is_refused(saved, tmp_path, cause):
    file = saved_as(load_file(saved("flux") / DIT) | MISFITS[cause], tmp_path / "odd.safetensors")
    message = refusal(saved("flux"), model=replacing(transformer=file))
    assert "odd.safetensors" in message
    assert cause in message


def with_options(options):
    return {f"{KEY}.comfy_quant": torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8)}


def in_header(options):
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": {KEY: options}})}


def fp8_file(base, path, options, place):
    tensors = forms.scaled_fp8(load_file(base / DIT), "weight_scale")[0]
    if place == "header":
        return saved_as(tensors, path, **in_header(options))
    return saved_as(tensors | with_options(options), path)


@pytest.mark.parametrize("place", ["tensor", "header"])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"format": "float8_e4m3fn", "convrot": True}, "unknown option convrot"),
        ({"format": "float8_e4m3fn", "params": {"group_size": 64}}, "unknown option group_size"),
        ({"format": "mxfp8"}, "format mxfp8"),
        ([1], "not a JSON object"),
    ],
)
def test_an_unknown_comfy_quant_option_is_refused(saved, tmp_path, place, options, words):
    file = fp8_file(saved("flux"), tmp_path / "odd.safetensors", options, place)
    message = refusal(saved("flux"), model=replacing(transformer=file))
    assert all(part in message for part in ("odd.safetensors", KEY, words, "Use a plain"))


@pytest.mark.parametrize("place", ["tensor", "header"])
def test_comfy_quant_options_that_change_no_value_are_accepted(saved, tmp_path, place):
    options = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True, "orig_dtype": "torch.bfloat16"}
    file = fp8_file(saved("flux"), tmp_path / "fp8.safetensors", options, place)
    assert checked(saved("flux"), model=replacing(transformer=file)).error is None


def test_comfy_quant_tensors_that_were_not_downloaded_are_left_to_the_worker(saved, tmp_path):
    base = saved("flux")
    file = fp8_file(base, tmp_path / "fp8.safetensors", {"format": "float8_e4m3fn"}, "tensor")
    files = ModelFiles(base, components={"transformer": forms.header_only(file)})
    assert preflight.plan(config_for(base, model=replacing(transformer=file)), files).error is None


def test_a_file_of_another_architecture_is_refused(saved, sd15, tmp_path):
    message = refusal(saved("flux"), model=replacing(transformer=saved_as(sd15, tmp_path / "sd.safetensors")))
    assert "sd.safetensors does not fit transformer (FluxTransformer2DModel)" in message


# The host store


def test_a_later_pod_takes_the_converted_blocks_from_the_store(flux2, claims, tmp_path, monkeypatch):
    base, tensors = flux2
    model = replacing(transformer=forms.save_gguf(tensors, tmp_path / "tune.gguf"))
    fields = {"model": model, "offload": LAYER, "hostStore": {"claimName": "store"}, "claims": claims}
    with started(base, **fields) as worker:
        first = generate(worker)
    monkeypatch.setattr(FlatBuffer, "move_to", None)
    monkeypatch.setattr("diffusion_worker.weights.host.store.HostStore._build", None)
    with started(base, **fields) as worker:
        assert difference(generate(worker), first) == 0
        assert reasons(worker) == []


@pytest.mark.parametrize(("form", "row_bytes"), [("gguf", 18), ("fp8", 32), ("scaled fp8", 32)])
def test_format_1_holds_a_quantised_layers_bias_then_its_bytes_then_its_scales(
    saved, flux_gguf, claims, tmp_path, monkeypatch, form, row_bytes
):
    """The layout is part of an entry's key. After a change here, users' entries would not be found."""
    tensors, file = load_file(saved("flux") / DIT), flux_gguf
    parts = {"bias": tensors[f"{KEY}.bias"]}
    layout = [[f"{KEY}.bias", [32], "torch.float32"], [f"{KEY}.weight", [32, row_bytes], "torch.uint8"]]
    if form == "gguf":
        parts["weight"] = torch.tensor(gguf.quantize(tensors[f"{KEY}.weight"].numpy(), forms.Q4))
    else:
        stored = forms.scaled_fp8(tensors, "weight_scale")[0]
        parts["weight"] = stored[f"{KEY}.weight"]
        if form == "fp8":
            stored = {key: tensor for key, tensor in stored.items() if not key.endswith("weight_scale")}
        else:
            parts["scale"] = stored[f"{KEY}.weight_scale"].repeat(32)
            layout.append([f"{KEY}.weight_scale", [32, 4], "torch.uint8"])
        file = saved_as(stored, tmp_path / "fp8.safetensors")
    layouts, attach = [], HostStore.attach_or_build

    def noting_layout(store, name, flat_buffers, layout, undo):
        layouts.append(json.dumps(layout))
        attach(store, name, flat_buffers, layout, undo)

    monkeypatch.setattr(HostStore, "attach_or_build", noting_layout)
    fields = {"offload": LAYER, "hostStore": {"claimName": "store"}, "claims": claims}
    with started(saved("flux"), model=replacing(transformer=file), **fields):
        (entry,) = claims.glob("store/*/*.weights")
    assert json.dumps(layout)[1:-1] in layouts[0]
    data = [part.view(torch.uint8).numpy().tobytes() for part in parts.values()]
    assert b"".join(each + bytes(-len(each) % 256) for each in data) in entry.read_bytes()


@pytest.mark.parametrize("form", ["transformer", DIT])
def test_the_store_identifies_a_component_by_its_own_source(saved, claims, tmp_path, form):
    base = saved("flux")
    shutil.copytree(base / "transformer", tmp_path / "transformer")
    spec = spec_for(base, model=replacing(transformer=tmp_path / form), hostStore={"claimName": "store"})
    # The base is a Hub commit, whose files never change. That says nothing of the component's files.
    files = replace(fetcher.fetch(spec.model, Folders(claims, claims), print), revision="a" * 40)
    info = inspect_pipeline(files, spec.model)

    def identity(revision):
        own = {"transformer": replace(files.components["transformer"], revision=revision)}
        store = open_store(WorkerConfig.resolve(spec), info, replace(files, components=own), ParallelState())
        return store._identities["transformer"]

    local, pinned = identity(None), identity("b" * 40)
    os.utime(tmp_path / DIT, (1, 1))
    assert identity(None) != local
    assert identity("b" * 40) == pinned != identity("c" * 40)
