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
from diffusion_worker.rank import store_identity
from diffusion_worker.sources import cache_ledger, fetcher, hub_client, needed_components
from diffusion_worker.sources.base import Folders
from diffusion_worker.sources.cache_ledger import Lease
from diffusion_worker.sources.pipeline_index import MODULAR_INDEX, STANDARD_INDEX, IndexEntry
from diffusion_worker.supervisor import supervisor
from tests.mock_hub import REPO, Hub, contents
from tests.support import TOY
from tests.worker import harness, pools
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
    return fetcher.fetch(model, Folders(folder, folder.parent / "cache"), progress, links or {}), model


def inspected(folder, **fields):
    return inspect_pipeline(*fetched(folder, **fields))


def folders_of(info):
    return {component.name: component.saved[0].folder for component in info.components}


def spec_of(**model):
    return WorkerSpec.model_validate({"model": model, "accelerator": {"type": "emulated"}})


def checked(folder):
    return preflight.check(
        spec_of(uri=f"file://{folder}"), Folders(folder, folder.parent / "cache"), fetch=False
    )


def add_to(config, **values):
    config.write_text(json.dumps((json.loads(config.read_text()) if config.exists() else {}) | values))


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
        {"place": OTHER, "subfolder": None},
        {"subfolder": "../elsewhere"},
        {"subfolder": "\ud800"},
    ],
)
def test_a_component_beside_the_index_is_taken_from_there(hub, folder, entry):
    edit(folder, "vae", **entry)
    files, model = fetched(folder)
    assert (files.layout(model).folder("vae"), hub.requests) == (folder / "vae", [])


def test_a_folder_of_the_components_name_may_be_a_link_to_another_models(folder, saved):
    shutil.rmtree(folder / "vae")
    (folder / "vae").symlink_to(saved("modular-flux") / "vae")
    assert folders_of(inspected(folder))["vae"] == folder / "vae"


def test_the_standard_indexs_folder_is_not_taken_for_the_top_of_another_repository(hub, folder):
    commit = hub.publish_in(OTHER, contents(folder / "vae"))
    edit(folder, "vae", place=OTHER, subfolder=None)
    shutil.copy(TOY / STANDARD_INDEX, folder)
    assert fetched(folder, pipelineClass="FluxModularPipeline")[0].link_commits == {f"hf://{OTHER}": commit}


@pytest.mark.parametrize("entry", [None, [], "vae", ["diffusers", 5], ["", ""], ["a", "b", "c"]])
def test_an_entry_that_names_no_class_counts_as_absent(folder, entry):
    add_to(folder / MODULAR_INDEX, vae=entry)
    with pytest.raises(Failure, match=r"CheckpointFileMissing: .* needs vae"):
        inspected(folder)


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
    report = preflight.check(spec, folders := Folders(tmp_path, tmp_path / "cache"), fetch=False)
    assert report.links == preflight.resolve_commit(spec, folders).links == {f"hf://{OTHER}": first}
    published = sum(len(data) for files in hub.commits.values() for data in files.values())
    assert report.needs.download_bytes == pytest.approx(published, rel=0.01)
    assert not (tmp_path / "cache").exists()
    hub.publish_in(OTHER, {})
    config = WorkerConfig.resolve(spec, report.revision, pins.for_links(report.links))
    files, _ = fetched(folder, links=config.link_commits, uri=config.model.uri)
    assert {found.revision for found in files.linked.values()} == {first}


def test_a_job_that_only_resolves_refuses_a_modular_pipeline_that_cannot_be_served(hub, folder):
    add_to(folder / MODULAR_INDEX, _blocks_class_name="MyBlocks")
    hub.publish(contents(folder))
    with pytest.raises(Failure, match=r"PipelineUnsupported: 'MyBlocks'"):
        preflight.resolve_commit(spec_of(uri=f"hf://{REPO}"), Folders(folder, folder))


def test_a_job_that_only_resolves_reads_no_file_of_a_repository_with_both_indexes(hub, folder):
    commit = hub.publish(contents(TOY) | {MODULAR_INDEX: b"{}"})
    report = preflight.resolve_commit(spec_of(uri=f"hf://{REPO}"), Folders(folder, folder))
    assert (report.revision, hub.downloads) == (commit, [])


def test_an_unpinned_link_is_told_before_any_weights_are_downloaded(hub, folder):
    commit = link_out(hub, folder)
    hub.publish(contents(folder))
    model, folders, told = Model(uri=f"hf://{REPO}"), Folders(folder, folder.parent / "cache"), []

    def fetch(commits):
        told.clear()
        fetcher.fetch(model, folders, print, commits, lambda: told.append({n for n, *_ in hub.downloads}))
        return told[:1]

    assert (fetch({}), fetch({f"hf://{OTHER}": commit})) == ([{MODULAR_INDEX}], [])


async def test_only_the_report_of_a_member_with_an_unpinned_link_says_so(hub, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "RankProcess", pools.Ranks())
    link_out(hub, folder)
    async with pools.pool(tmp_path, {"linked": pools.member(folder), "plain": pools.member()}) as pool:
        await pool.serves("linked", "plain")
        said = [(await pool.get(f"/status/{name}")).get("unpinnedLinks") for name in ("linked", "plain")]
    assert said == [True, None]


def test_a_new_commit_of_a_linked_repository_changes_only_its_own_entries_in_the_host_store(hub, folder):
    def identities():
        files, model = fetched(folder)
        parts = inspect_pipeline(files, model).components
        return {part.name: store_identity._origin(part, files, model) for part in parts}

    same_files = hub.commits[link_out(hub, folder)]
    before = identities()
    hub.publish_in(OTHER, same_files)
    assert [name for name, identity in identities().items() if identity != before[name]] == ["vae"]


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
        assert "unpinnedLinks" not in worker.http.get("/status").json()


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


@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("tokenizer_config.json", {"fast_tokenizer_files": ["../../outside/tokenizer.1.0.json"]}),
        ("tokenizer_config.json", {"vocab": "outside.json"}),
        ("tokenizer_config.json", {"gguf_file": "../../outside.gguf"}),
        ("tokenizer_config.json", {"init_inputs": ["outside.json"]}),
        ("processor_config.json", {"audio_tokenizer": {"audio_tokenizer_name_or_path": "outside"}}),
        ("audio_tokenizer_config.json", {"audio_tokenizer_name_or_path": "outside"}),
    ],
)
def test_a_tokenizers_config_cannot_name_a_path(folder, file, values):
    add_to(folder / "tokenizer" / file, **values)
    with pytest.raises(Failure, match=rf"PipelineUnsupported: tokenizer names a path.*{file}"):
        checked(folder)


def test_the_paths_that_older_savers_left_in_configs_are_not_followed(hub, folder):
    stale = dict.fromkeys(
        ("tokenizer_file", "special_tokens_map_file", "vocab_file", "name_or_path"), "/gone"
    )
    add_to(folder / "tokenizer/tokenizer_config.json", **stale)
    for name in ("text_encoder", "vae"):
        add_to(folder / name / "config.json", _name_or_path="/gone")
    assert (checked(folder).error, hub.requests) == (None, [])


def test_an_encoders_config_cannot_name_a_kernel_on_the_hub(hub, folder):
    add_to(folder / "text_encoder/config.json", attn_implementation=OTHER)
    with pytest.raises(
        Failure, match=r"^PipelineUnsupported: text_encoder.*acme/parts, which is remote code"
    ):
        inspected(folder)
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
