"""The LoRAs that the loaders of diffusers' modular pipelines accept do here what they do there."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from diffusion_api.reasons import Failure
from diffusion_worker.lora.reader import LoraReader
from diffusion_worker.pipelines.pipeline_info import inspect_pipeline
from diffusion_worker.requests.params import LoraFile
from diffusion_worker.sources.model_files import ModelFiles
from tests import modular_zoo, original_dits, zoo
from tests.worker.harness import (
    BOTH,
    arguments_of,
    difference,
    generate,
    load_plain,
    plain,
    reasons,
    spec_for,
    started,
)
from tests.worker.lora.plans import plan_of
from tests.worker.lora_reference import File, listing
from tests.worker.rank.concurrency import request

pytestmark = pytest.mark.slow
PEFT, KOHYA = ("lora_A", "lora_B"), ("lora_down", "lora_up")
ADAPTER = ("lora_A.default", "lora_B.default")
H3 = "modular-minimax-h3"
ONE_STEP = {"num_inference_steps": 2}  # MiniMax-H3 counts the end of its schedule too.


def _h3_with_published_heads():
    """diffusers takes a head to be 128 wide when it reorders DiffSynth-Studio's rows."""
    parts = modular_zoo.FAMILIES[H3].build()
    dit = parts["transformer"]
    wide = (type(dit).from_config(dit.config, attention_head_dim=128, num_layers=2) for _ in range(2))
    return parts | dict(zip(("transformer", "transformer_ref"), wide, strict=True))


WIDE_H3 = replace(modular_zoo.FAMILIES[H3], build=_h3_with_published_heads)


def factors(checkpoint, prefix="", names=PEFT, within="", alpha=None):
    """Factors of two ranks, for each matrix whose name has `within`."""
    tensors, generator = {}, torch.Generator().manual_seed(0)
    matrices = (key for key, weight in checkpoint.items() if weight.ndim == 2 and key.endswith(".weight"))
    for number, key in enumerate(key for key in matrices if within in key):
        (rows, columns), rank, layer = checkpoint[key].shape, 2 + number % 2, key.removesuffix(".weight")
        layer = prefix + (layer.replace(".", "_") if prefix.endswith("_") else layer)
        tensors[f"{layer}.{names[0]}.weight"] = torch.randn(rank, columns, generator=generator) / columns**0.5
        tensors[f"{layer}.{names[1]}.weight"] = torch.randn(rows, rank, generator=generator) / 4
        tensors |= {f"{layer}.alpha": torch.tensor(alpha)} if alpha else {}
    return tensors


def original(pipeline, *args, **options):
    return factors(original_dits.original(pipeline.transformer), *args, **options)


def own(pipeline, *args, **options):
    return factors(pipeline.transformer.state_dict(), *args, **options)


def with_theirs(folder, path, arguments, **options):
    theirs = load_plain(folder)
    untouched = plain(theirs, arguments)
    theirs.load_lora_weights(path, **options)
    expected = plain(theirs, arguments)
    assert difference(expected, untouched) > 2e-3, "the LoRA must matter"
    return expected


# How each trainer writes a file, and the file's header.
H3_FILES = {
    "ai-toolkit": (lambda p: original(p, "diffusion_model."), None),
    "musubi": (lambda p: original(p, "lora_unet_", KOHYA, alpha=1.5), {"alpha": "8"}),
    "diffsynth": (lambda p: original(p, "", ADAPTER), None),
    "lightx2v": (original, {"alpha": "1.5"}),
    "wordy": (original, {"alpha": "one"}),
    "pika": (lambda p: own(p, "", ADAPTER), None),
}


@pytest.fixture(scope="module")
def h3(saved, tmp_path_factory):
    """A rank with both DiTs and a LoRA from each trainer, and the folder of those."""
    folder, pipeline, loras = tmp_path_factory.mktemp("loras"), load_plain(saved(WIDE_H3)), []
    files = H3_FILES | {"reference": (lambda p: own(p, "transformer_ref."), None)}
    for name, (tensors, header) in files.items():
        save_file(tensors(pipeline), folder / f"{name}.safetensors", header)
        loras.append({"name": name, "uri": f"file://{folder}/{name}.safetensors"})
    loras.append(
        {"name": "aimed", "uri": f"file://{folder}/pika.safetensors", "component": "transformer_ref"}
    )
    with started(saved(WIDE_H3), model={"loras": loras}, offload=BOTH) as rank_worker:
        assert reasons(rank_worker) == []
        yield rank_worker, folder


@pytest.mark.parametrize("trainer", H3_FILES)
@pytest.mark.sample("diffsynth", "lightx2v")
def test_each_trainers_lora_for_minimax_h3_gives_diffusers_video(trainer, h3, saved):
    (rank_worker, folder), arguments = h3, arguments_of(H3) | ONE_STEP
    expected = with_theirs(saved(WIDE_H3), folder / f"{trainer}.safetensors", arguments)
    assert difference(generate(rank_worker, arguments, lora=(trainer, 1.0)), expected) <= 2e-4


@pytest.mark.parametrize(("name", "count"), [("pika", 0), ("reference", 1), ("aimed", 1)])
def test_a_request_is_told_of_a_lora_for_the_dit_that_it_does_not_run(name, count, h3):
    h3[0].runner.run(request(arguments_of(H3) | ONE_STEP, lora=(name, 1.0)))
    told = [
        text for text in h3[0].runner.warnings if f"{name} has no effect: it changes transformer_ref" in text
    ]
    assert len(told) == count


def test_a_lora_for_a_dit_that_is_not_loaded_does_not_land_on_its_twin(h3, saved):
    model = {"loras": [{"name": "a", "uri": f"file://{h3[1]}/reference.safetensors", "default": True}]}
    with (
        pytest.raises(Failure, match="it is for transformer_ref, which is not loaded"),
        started(saved(WIDE_H3), model=model | {"workflows": ["t2va"]}),
    ):
        pass


@pytest.mark.parametrize(
    "prefixes", [[""], ["transformer_ref."], ["transformer.", "transformer_ref."]], ids=str
)
@pytest.mark.sample(every=2)
def test_a_lone_reference_dit_takes_its_own_keys_and_those_that_name_no_dit(prefixes, saved, tmp_path):
    layer, tensors = {"proj_in.weight": torch.empty(zoo.WIDTH, 16)}, {}
    for number, prefix in enumerate(prefixes):
        tensors |= {key: torch.full_like(factor, number) for key, factor in factors(layer, prefix).items()}
    tensors |= factors({"proj_out.weight": torch.empty(16, zoo.WIDTH)}, prefixes[-1])
    save_file(tensors, path := tmp_path / "a.safetensors")
    model = spec_for(saved(H3), model={"workflows": ["ref2va"]}).model
    contents = LoraReader(inspect_pipeline(ModelFiles(saved(H3)), model)).read(LoraFile("a", path))
    found = {update.place.module: update for update in contents.updates}
    assert {update.place.component for update in contents.updates} == {"transformer_ref"}
    assert (found["proj_in"].change.up.max(), len(contents.skipped)) == (
        len(prefixes) - 1,
        2 * len(prefixes) - 2,
    )


def _anima(pipeline):
    conditioner = factors(
        pipeline.text_conditioner.state_dict(), "diffusion_model.llm_adapter.", within="blocks"
    )
    return original(pipeline, "diffusion_model.") | conditioner


FILES = {
    "anima": _anima,
    "flux3": lambda p: original(p, "diffusion_model.", within="_blocks."),
    "krea2": lambda p: original(p, "base_model.model."),
    "ideogram4": lambda p: original(p, "diffusion_model.", KOHYA, within="layers.", alpha=1.5),
    "flux": lambda p: own(p, "transformer.", within="attn"),
    "qwen-image21": lambda p: own(p, "transformer.", within="attn"),
    "echo": lambda p: own(p, "diffusion_model.", within="attn1.to_"),
}


@pytest.mark.parametrize("family", FILES)
@pytest.mark.exhaustive
def test_another_familys_lora_gives_diffusers_image(family, saved, tmp_path):
    folder, arguments = saved(f"modular-{family}"), arguments_of(f"modular-{family}")
    loras = listing({"a": File(FILES[family](load_plain(folder)), {})}, tmp_path)
    expected = with_theirs(folder, tmp_path / "a.safetensors", arguments)
    assert plan_of(folder, loras).fallbacks == ()
    with started(folder, model={"loras": loras}, offload=BOTH) as rank_worker:
        assert difference(generate(rank_worker, arguments, lora=("a", 1.0)), expected) <= 2e-4
