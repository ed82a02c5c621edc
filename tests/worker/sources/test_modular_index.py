"""Where a modular pipeline's components come from: beside its index, from other repositories, or the spec."""

import json
import shutil

import diffusers
import pytest
import torch

from diffusion_api import pins
from diffusion_api.reasons import Failure
from diffusion_api.spec import Model, WorkerSpec
from diffusion_worker.config import WorkerConfig
from diffusion_worker.pipelines import list_components
from diffusion_worker.pipelines.pipeline_info import inspect_pipeline
from diffusion_worker.planner import preflight
from diffusion_worker.sources import cache_ledger, hub_client, model_files, needed_components
from diffusion_worker.sources.base import Folders
from diffusion_worker.sources.cache_ledger import Lease
from diffusion_worker.sources.pipeline_index import MODULAR_INDEX, STANDARD_INDEX, IndexEntry
from tests.mock_hub import REPO, Hub, contents
from tests.support import TOY
from tests.worker import harness
from tests.worker.process import launched

pytestmark = pytest.mark.slow
OTHER, WEIGHTS = "acme/parts", "diffusion_pytorch_model.safetensors"


@pytest.fixture(autouse=True)
def without_a_child_process(monkeypatch):
    monkeypatch.setattr(needed_components, "_ask", list_components.answer)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub({}) as hub:
        hub.answer_in(monkeypatch, tmp_path)
        yield hub


@pytest.fixture
def folder(saved, tmp_path):
    """A copy, whose index still names the absolute path of the original."""
    return shutil.copytree(saved("modular-flux"), tmp_path / "model")


def edit(folder, name, classes=None, **fields):
    index = json.loads((folder / MODULAR_INDEX).read_text())
    if "place" in fields:
        fields["pretrained_model_name_or_path"] = fields.pop("place")
    index[name] = [*(classes or index[name][:2]), index[name][2] | fields]
    (folder / MODULAR_INDEX).write_text(json.dumps(index))


def take_out(folder, name, prefix=""):
    """Remove a component, and return its files under a prefix."""
    files = {prefix + file: data for file, data in contents(folder / name).items()}
    shutil.rmtree(folder / name)
    return files


def link_out(hub, folder):
    """Move the VAE to the top of another repository, and a tokenizer and the scheduler to its subfolders."""
    files = {}
    for name, subfolder in (("vae", ""), ("tokenizer_2", "text/t5"), ("scheduler", "flow")):
        files |= take_out(folder, name, subfolder and f"{subfolder}/")
        edit(folder, name, [None, None], place=OTHER, subfolder=subfolder)
    return hub.publish_in(OTHER, files | {f"other/{WEIGHTS}": b"clutter", "code.py": b"clutter"})


def fetched(folder, progress=lambda _: None, links=None, **fields):
    model = Model.model_validate({"uri": f"file://{folder}"} | fields)
    return model_files.fetch(model, Folders(folder, folder.parent / "cache"), progress, links or {}), model


def inspected(folder, **fields):
    return inspect_pipeline(*fetched(folder, **fields))


def folders_of(info):
    return {component.name: component.saved[0].folder for component in info.components}


def spec_of(**model):
    return WorkerSpec.model_validate({"model": model, "accelerator": {"type": "emulated"}})


def difference_from_plain(folder, original, **model):
    arguments = harness.arguments_of("modular-flux")
    with harness.started(folder, offload=harness.BOTH, model=model) as worker:
        ours = harness.generate(worker, arguments)
    return harness.difference(ours, harness.plain(harness.load_plain(original), arguments))


@pytest.mark.parametrize(
    "entry",
    [
        {},
        {"place": None},
        {"place": "out"},
        {"place": "acme/former-name", "revision": "gone"},
        {"place": None, "repo": "acme/former-name"},
        {"place": "/old/vae", "subfolder": None},
        {"subfolder": "../elsewhere"},
    ],
)
def test_a_component_beside_the_index_is_taken_from_there(hub, folder, entry):
    edit(folder, "vae", **entry)
    files, model = fetched(folder)
    assert (files.layout(model).folder("vae"), hub.requests) == (folder / "vae", [])


def test_a_subfolder_that_differs_from_the_name_is_followed_locally_and_on_the_hub(hub, folder):
    (folder / "parts").mkdir()
    (folder / "vae").rename(folder / "parts/decoder")
    edit(folder, "vae", subfolder="parts/decoder")
    hub.publish(contents(folder))
    assert folders_of(inspected(folder))["vae"] == folder / "parts/decoder"
    assert contents(fetched(folder, uri=f"hf://{REPO}")[0].root) == contents(folder)


def test_a_folder_beside_the_index_is_not_taken_for_another_repositorys_of_that_name(hub, folder):
    hub.publish_in(OTHER, take_out(folder, "text_encoder_2", "text_encoder/"))
    edit(folder, "text_encoder_2", place=OTHER, subfolder="text_encoder")
    found = folders_of(inspected(folder))
    assert found["text_encoder"] == folder / "text_encoder"
    assert found["text_encoder_2"].parts[-2:] == (hub.heads[OTHER], "text_encoder")


def test_components_from_another_repository_give_plain_diffusers_image(hub, folder, saved):
    link_out(hub, folder)
    assert difference_from_plain(folder, saved("modular-flux")) < harness.TOLERANCE
    assert not {name for name, *_ in hub.downloads} & {f"other/{WEIGHTS}", "code.py"}


def test_a_linked_repository_is_fetched_with_the_token_and_progress_and_then_serves_offline(
    hub, folder, monkeypatch
):
    link_out(hub, folder)
    hub.token, percents = "hf_sesame", []
    with pytest.raises(Failure, match=r"ModelAccessDenied.*from hf://acme/parts.*components\.scheduler\.uri"):
        fetched(folder)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    first, _ = fetched(folder, percents.append)
    assert percents == sorted(percents) and percents[0] < percents[-1] == 100
    hub.status = 503
    monkeypatch.setattr(hub_client, "RETRY_SECONDS", 0)
    assert fetched(folder)[0].linked == first.linked


def test_the_preflight_pins_a_linked_repository_from_headers_and_workers_read_that_commit(
    hub, folder, tmp_path
):
    first = link_out(hub, folder)
    hub.publish(contents(folder))
    spec = spec_of(uri=f"hf://{REPO}")
    report = preflight.check(spec, Folders(tmp_path, tmp_path / "cache"), fetch=False)
    assert report.links == preflight.resolve_commit(spec).links == {f"hf://{OTHER}": first}
    published = sum(len(data) for files in hub.commits.values() for data in files.values())
    assert report.needs.download_bytes == pytest.approx(published, rel=0.01)
    assert not (tmp_path / "cache").exists()
    hub.publish_in(OTHER, {})
    config = WorkerConfig.resolve(spec, report.revision, pins.for_links(report.links))
    files, _ = fetched(folder, links=config.link_commits, uri=config.model.uri)
    assert {found.revision for found in files.linked.values()} == {first}


@pytest.mark.exhaustive
def test_a_worker_serves_its_pinned_commit_over_http(hub, folder, tmp_path):
    pinned = f"--pins=hf://{OTHER}={link_out(hub, folder)}"
    hub.publish_in(OTHER, {})
    spec, env = (
        {"model": {"uri": f"file://{folder}"}, "accelerator": {"type": "emulated"}},
        {"HF_ENDPOINT": hub.url},
    )
    with launched(tmp_path / "worker", spec, f"--cache-dir={tmp_path}", pinned, env=env) as worker:
        body = {"prompt": "a river", "size": "32x32", "num_inference_steps": 2}
        assert worker.ready().http.post("/v1/images/generations", json=body).status_code == 200


def test_a_linked_download_is_pruned_only_once_no_model_holds_it(hub, folder, tmp_path):
    link_out(hub, folder)
    with (lease := Lease()).collecting():
        vae = fetched(folder, cacheMaxSize="1")[0].linked["vae"].path / WEIGHTS
    assert vae.exists()
    lease.end()
    cache_ledger.prune(tmp_path / "cache", 1)
    assert not vae.exists()


def test_only_the_components_of_the_offered_workflows_are_downloaded(hub, folder, saved, monkeypatch):
    qwen = shutil.copytree(saved("modular-qwen-image"), folder.with_name("qwen"))
    shutil.copytree(qwen / "transformer", qwen / "controlnet", dirs_exist_ok=True)
    edit(qwen, "controlnet", place=REPO, subfolder="controlnet")
    hub.publish(contents(qwen))
    questions = []
    monkeypatch.setattr(
        needed_components, "_ask", lambda text: questions.append(text) or list_components.answer(text)
    )
    for _ in range(2):
        files, model = fetched(qwen, uri=f"hf://{REPO}", workflows=["text2image"])
    assert set(contents(qwen)) - set(contents(files.root)) == {
        f"controlnet/{WEIGHTS}",
        "controlnet/config.json",
    }
    assert len(questions) == 1 and "controlnet" not in folders_of(inspect_pipeline(files, model))


def test_a_field_that_lets_a_pipeline_be_served_counts_before_its_download(hub, folder, saved):
    files = contents(saved("modular-pan2"))
    index = json.loads(files[MODULAR_INDEX]) | {"enable_safety_checker": True}
    hub.publish(files | {MODULAR_INDEX: json.dumps(index).encode()})
    with pytest.raises(Failure, match="disableSafetyChecker"):
        fetched(folder, uri=f"hf://{REPO}")
    assert "transformer" in folders_of(inspected(folder, uri=f"hf://{REPO}", disableSafetyChecker=True))


def test_a_repository_that_no_offered_workflow_needs_is_never_asked_for(hub, folder, saved):
    qwen = shutil.copytree(saved("modular-qwen-image"), folder.with_name("qwen"))
    shutil.rmtree(qwen / "controlnet", ignore_errors=True)
    edit(qwen, "controlnet", place="acme/absent", subfolder="")
    assert "controlnet" not in folders_of(inspected(qwen, workflows=["text2image"])) and not hub.requests
    with pytest.raises(Failure, match="The index takes controlnet from hf://acme/absent"):
        fetched(qwen)


@pytest.mark.parametrize("name", ["vae", "tokenizer", "scheduler"])
@pytest.mark.parametrize(
    "entry",
    [
        {"place": "{outside}"},
        {"place": "outside"},
        {"place": "../outside"},
        {"place": "file://{outside}"},
        {"place": "{hub}/acme/parts"},
        {"place": OTHER, "subfolder": "../outside/{name}"},
        {"place": OTHER, "subfolder": "{outside}/{name}"},
        {"place": OTHER, "revision": "../../x"},
        {"subfolder": "link"},
    ],
)
def test_an_index_cannot_name_another_local_path_or_a_url(hub, folder, monkeypatch, name, entry):
    outside = folder.with_name("outside")
    shutil.move(folder / name, outside / name)
    (folder / "link").symlink_to(outside / name)
    monkeypatch.chdir(folder.parent)
    edit(folder, name, **{k: v.format(outside=outside, name=name, hub=hub.url) for k, v in entry.items()})
    files, model = fetched(folder)
    with pytest.raises(Failure, match=rf"CheckpointFileMissing: .*set model\.components\.{name}\.uri"):
        files.layout(model).folder(name)
    assert not hub.requests


def test_a_name_like_a_repositorys_is_never_read_from_the_working_folder(hub, folder, monkeypatch):
    shutil.move(folder / "vae", folder.parent / OTHER / "vae")
    monkeypatch.chdir(folder.parent)
    edit(folder, "vae", place=OTHER)
    with pytest.raises(Failure, match="The Hub shows no acme/parts"):
        fetched(folder)


def test_the_spec_overrides_the_entries_that_a_worker_refuses(hub, folder, saved):
    original, names = saved("modular-flux"), ("vae", "tokenizer_2", "scheduler")
    hub.publish(take_out(folder, "scheduler"))
    for name in names[:2]:
        take_out(folder, name)
    edit(folder, "vae", place="acme/absent")
    with pytest.raises(Failure, match=r"no other path or URL.*model\.components\.scheduler\.uri"):
        inspected(folder, components={name: {"uri": f"file://{original}"} for name in names[:2]})
    uris = (f"file://{original}", f"file://{original}/tokenizer_2", f"hf://{REPO}")
    components = {name: {"uri": text} for name, text in zip(names, uris, strict=True)}
    assert difference_from_plain(folder, original, components=components) < harness.TOLERANCE
    with pytest.raises(Failure, match="it has no weights, so it takes only a uri"):
        inspected(folder, components=components | {"scheduler": {"uri": uris[2], "dtype": "float16"}})


def test_an_entrys_variant_and_revision_are_followed(hub, folder):
    files = take_out(folder, "vae")
    half = WEIGHTS.replace(".", ".fp16.")
    commit = hub.publish_in(OTHER, files | {half: files[WEIGHTS], WEIGHTS: b"clutter"})
    hub.publish_in(OTHER, {})
    edit(folder, "vae", place=OTHER, subfolder="", variant="fp16", revision=commit)
    (vae,) = (each for each in inspected(folder).components if each.name == "vae")
    assert [path.parts[-2:] for path in vae.checkpoint.paths] == [(commit, half)]


def test_a_url_of_a_single_file_on_the_hub_is_fetched_from_its_repository(hub, folder):
    hub.publish_in(OTHER, {"files/dit.safetensors": (folder / "transformer" / WEIGHTS).read_bytes()})
    (folder / "transformer" / WEIGHTS).unlink()
    url = f"https://huggingface.co/{OTHER}/blob/main/files/dit.safetensors"
    edit(folder, "transformer", place=url, subfolder="")
    (dit,) = (each for each in inspected(folder).components if each.role == "dit")
    assert dit.single_file and dit.checkpoint.paths[0].name == "dit.safetensors"


def test_an_auto_class_or_none_stands_for_the_class_that_the_config_names(folder):
    edit(folder, "vae", [None, None], type_hint=[None, None])
    edit(folder, "text_encoder", [None, None], type_hint=["transformers", "AutoModel"])
    classes = {each.name: type(each.meta_model).__name__ for each in inspected(folder).components}
    assert (classes["vae"], classes["text_encoder"]) == ("AutoencoderKL", "CLIPTextModel")


@pytest.mark.parametrize("hint", [["planted", "Model"], ["diffusers", "DiffusionPipeline"]])
def test_a_class_that_is_no_stock_component_is_refused_and_no_code_is_imported(folder, hint):
    for place in (folder, folder / "vae"):
        (place / "planted.py").write_text("raise SystemExit")
    edit(folder, "vae", hint, type_hint=hint)
    with pytest.raises(Failure, match="no stock class"):
        inspected(folder)


def test_custom_blocks_are_refused_before_any_weights_are_downloaded(hub, folder):
    custom = {"modular_config.json": b'{"auto_map": {"ModularPipelineBlocks": "block.Mine"}}'}
    hub.publish(contents(folder) | custom)
    with pytest.raises(Failure, match=r"PipelineUnsupported.*custom blocks"):
        fetched(folder, uri=f"hf://{REPO}")
    assert {name for name, *_ in hub.downloads} == {MODULAR_INDEX, *custom}


@pytest.mark.parametrize(
    ("standard", "asked", "served"),
    [
        ("FluxPipeline", None, "FluxPipeline"),
        ("FluxPipeline", "FluxModularPipeline", "FluxModularPipeline"),
        ("ModularPipeline", None, "FluxModularPipeline"),
    ],
)
def test_of_two_indexes_the_modular_one_needs_a_modular_class(hub, folder, standard, asked, served):
    index = json.loads((TOY / STANDARD_INDEX).read_text()) | {"_class_name": standard}
    saved = json.loads((folder / MODULAR_INDEX).read_text())
    index |= {name: entry[:2] for name, entry in saved.items() if isinstance(entry, list)}
    hub.publish(contents(folder) | {STANDARD_INDEX: json.dumps(index).encode()})
    assert inspected(folder, uri=f"hf://{REPO}", pipelineClass=asked).adapter.name == served


def test_a_modular_class_takes_a_folder_that_has_only_the_standard_index(folder):
    info = inspected(folder, uri=f"file://{TOY}", pipelineClass="FluxModularPipeline")
    assert (info.adapter.name, folders_of(info)["vae"]) == ("FluxModularPipeline", TOY / "vae")


@pytest.mark.exhaustive
def test_the_name_of_each_class_that_the_blocks_load_tells_whether_it_has_weights():
    pipelines = [getattr(diffusers, name) for name in dir(diffusers) if name.endswith("ModularPipeline")]
    blocks = [
        getattr(diffusers, each.default_blocks_name)() for each in pipelines if each.default_blocks_name
    ]
    specs = [spec for each in blocks for spec in each.expected_components]
    kinds = {spec.type_hint for spec in specs if spec.default_creation_method == "from_pretrained"}
    kinds |= {kind for kind in vars(diffusers.guiders).values() if isinstance(kind, type)}
    wrong = [
        kind
        for kind in kinds
        if kind
        and "SafetyChecker" not in kind.__name__
        and IndexEntry("", kind.__module__, kind.__name__).has_weights
        != (issubclass(kind, torch.nn.Module) or kind.__name__.startswith("AutoModel"))
    ]
    assert len(kinds) > 50 and wrong == []
