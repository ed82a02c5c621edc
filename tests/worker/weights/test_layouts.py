"""Every layout of a checkpoint that diffusers loads, from a folder and from the Hub."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from diffusion_api.spec import Model
from diffusion_worker.sources import fetcher
from diffusion_worker.sources.base import Folders
from tests import unusual_pipelines as unusual
from tests.mock_hub import REPO, Hub, contents, write_released_cache
from tests.worker.harness import BOTH, component, difference, generate, load_plain, plain, reasons, started

STEPS = {"num_inference_steps": 3}


@pytest.fixture
def flat(saved, tmp_path):
    """A pipeline whose files all lie in its root, as in google/ddpm-cifar10-32."""
    (folder := tmp_path / "flat").mkdir()
    for path in saved(unusual.ddpm).rglob("*.*"):
        shutil.copy(path, folder)
    return folder


@pytest.fixture
def two_sets(saved, tmp_path):
    """A Flux whose T5 has a set of weights under each library's names, as LTX-2's encoder has."""
    folder = shutil.copytree(saved("flux"), tmp_path / "flux")
    whole = folder / "text_encoder_2/model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(whole).items()}
    whole.unlink()
    for stem, sign in (("model", 1), ("diffusion_pytorch_model", -1)):
        shard = f"{stem}-00001-of-00001.safetensors"
        save_file({key: sign * t for key, t in tensors.items()}, whole.with_name(shard), {"format": "pt"})
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard)}
        whole.with_name(f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    return folder


def fetch(cache):
    return fetcher.fetch(Model(uri=f"hf://{REPO}"), Folders(cache, cache), lambda _: None).root


def test_components_in_the_root_are_planned_and_streamed(flat):
    with started(flat, offload={"mode": "layer", "components": ["dit"]}) as rank_worker:
        assert (component(rank_worker, "unet").placement, reasons(rank_worker)) == ("streamed", [])
        assert difference(generate(rank_worker, STEPS), plain(load_plain(flat), STEPS)) <= 1e-4


def test_of_two_sets_of_weights_the_components_library_decides(two_sets):
    with started(two_sets, offload=BOTH) as rank_worker:
        assert reasons(rank_worker) == []
        assert difference(generate(rank_worker), plain(load_plain(two_sets))) <= 1e-4


def test_the_hub_gives_files_in_the_root(flat, tmp_path, monkeypatch):
    with Hub(contents(flat) | {"diffusion_pytorch_model.bin": b"", "modeling_ddpm.py": b""}) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        assert contents(fetch(tmp_path / "cache")) == contents(flat)


def test_the_hub_gives_every_model_of_a_component(saved, tmp_path, monkeypatch):
    files = contents(saved(unusual.sdxl_adapters))
    with Hub(files) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        assert contents(fetch(tmp_path / "cache")) == files


def test_the_hub_gives_only_the_set_that_the_library_reads(two_sets, tmp_path, monkeypatch):
    files = contents(two_sets)
    with Hub(files) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        fetched = contents(fetch(tmp_path / "cache"))
    assert {name for name in files if "text_encoder_2/diffusion" not in name} == fetched.keys()


def test_a_cache_of_the_last_release_starts_without_the_hub(saved, tmp_path, monkeypatch):
    files = contents(saved("flux"))
    with Hub(files) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        root = write_released_cache(tmp_path / "cache", hub.main, files)
        hub.status = 503
        assert fetch(tmp_path / "cache") == root


def test_a_cache_of_the_last_release_that_holds_the_wrong_set_is_completed(two_sets, tmp_path, monkeypatch):
    files = contents(two_sets)
    with Hub(files) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        earlier = {name: data for name, data in files.items() if "text_encoder_2/model" not in name}
        write_released_cache(tmp_path / "cache", hub.main, earlier)
        model = Model(uri=f"hf://{REPO}@{hub.main}")
        root = fetcher.fetch(model, Folders(tmp_path, tmp_path / "cache"), lambda _: None).root
    assert contents(root).keys() == {name for name in files if "text_encoder_2/diffusion" not in name}
    assert contents(root).items() <= files.items()
    assert {name for name, *_ in hub.downloads} == files.keys() - earlier.keys()
