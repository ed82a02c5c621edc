"""Lists of LoRAs, defaults, experts and file names, and what many LoRAs do to memory."""

import json
from functools import partial

import httpx
import openai
import pytest
import torch
from safetensors.torch import save_file

from diffusion_api.reasons import Failure
from diffusion_worker.acceleration import compilation
from diffusion_worker.planner import preflight
from diffusion_worker.planner.host_estimate import HostEstimate
from diffusion_worker.platforms.registry import open_platform
from diffusion_worker.sources import fetcher
from diffusion_worker.sources.base import Folders
from tests.cli.planning import planned
from tests.support import levels_apart, pixels_of
from tests.worker.harness import BOTH, PHOTO, difference, generate, load_plain, plain, spec_for, started
from tests.worker.lora.plans import plan_of
from tests.worker.lora.trainers import (
    ATTENTION,
    flux_from_kohya,
    flux_from_xlabs,
    kohya,
    ordinary,
    qwen_from_musubi,
    sdxl_from_kohya,
    trained,
    update,
    wan_from_comfyui,
    with_norms,
)
from tests.worker.process import launched
from tests.zoo import PICTURE, VIDEO, WIDTH

pytestmark = pytest.mark.slow
WAN = "diffusion_model.blocks.0.self_attn"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


@pytest.fixture
def entry(tmp_path):
    """Writes a file, and returns its entry of model.loras."""

    def write(name, tensors, **fields):
        save_file(tensors, path := tmp_path / f"{name}.safetensors")
        return {"name": name, "uri": f"file://{path}"} | fields

    return write


def path_of(lora):
    return lora["uri"].removeprefix("file://")


def plain_stack(folder, loras, choices, arguments=PICTURE):
    pipeline, paths = load_plain(folder), {lora["name"]: path_of(lora) for lora in loras}
    for name, _ in choices:
        pipeline.load_lora_weights(paths[name], adapter_name=name)
    if choices:
        pipeline.set_adapters(*map(list, zip(*choices, strict=True)))
    return plain(pipeline, arguments)


def run_preflight(folder, loras, **fields):
    return preflight.check(spec_for(folder, model={"loras": loras}, **fields), Folders(folder, folder), False)


def test_each_stack_gives_plain_diffusers_image_whatever_came_before(saved, entry, tmp_path):
    """A DoRA comes first, because peft would also rescale the LoRAs before it."""
    folder, parts = saved("flux"), {"transformer": ["to_q"]}
    dora = trained(load_plain(folder), tmp_path / "dora", parts, lora_alpha=8, use_dora=True)
    loras = [
        entry("a", ordinary()),
        entry("kohya", flux_from_kohya()),
        entry("norms", with_norms()),
        {"name": "dora", "uri": f"file://{dora}"},
    ]
    stacks = [
        [("dora", 1.0), ("a", 0.5), ("kohya", -0.7)],
        [("dora", 0.6), ("a", 1.0)],
        [("kohya", 1.0), ("norms", 1.0)],
        [("a", 1.0)],
        [],
    ]
    expected = [plain_stack(folder, loras, choices) for choices in stacks]
    assert all(difference(image, expected[-1]) > 2e-3 for image in expected[:-1])
    with started(folder, model={"loras": loras}, offload=BOTH, cache={"promptEmbeddings": True}) as worker:
        for index in (0, 1, 2, 3, 4, 1, 0):
            assert difference(generate(worker, lora=stacks[index]), expected[index]) <= 1e-4, index


def test_lokr_and_lora_files_may_update_the_same_layer(saved, entry):
    folder, layer = saved("flux2"), f"{ATTENTION}.to_v"
    outputs, inputs = load_plain(folder).transformer.transformer_blocks[0].attn.to_v.weight.shape

    def lokr():
        second = torch.randn(outputs // 4, inputs // 4)
        return {f"{layer}.lokr_w1": torch.randn(4, 4), f"{layer}.lokr_w2": second}

    lora = partial(update, layer, inputs, outputs)
    loras = [entry("lora1", lora()), entry("kron1", lokr()), entry("lora2", lora()), entry("kron2", lokr())]
    stacks = [[], [("lora1", 1.0)], [("kron1", 0.5)], [("lora2", 0.5)], [("kron2", 1.0), ("lora1", 1.0)]]
    expected = [plain_stack(folder, loras, choices) for choices in stacks]
    assert all(difference(image, expected[0]) > 1e-3 for image in expected[1:])
    run_preflight(folder, loras)
    with started(folder, model={"loras": loras}, offload=BOTH) as worker:
        for choices, image in zip(stacks, expected, strict=True):
            assert difference(generate(worker, lora=choices), image) <= 1e-4, choices


def test_256_loras_load_and_the_last_one_applies(saved, entry):
    loras = [entry(f"n{n}", update(f"{ATTENTION}.to_v")) for n in range(256)]
    with started(saved("flux"), model={"loras": loras}, offload=BOTH) as worker:
        choices = [("n255", 1.0), ("n0", 0.5)]
        assert difference(generate(worker, lora=choices), plain_stack(saved("flux"), loras, choices)) <= 1e-4


def test_component_aims_each_file_at_its_expert(saved, entry):
    loras = [
        entry("high", kohya(f"{WAN}.v"), component="transformer"),
        entry("low", kohya(f"{WAN}.v") | kohya(f"{WAN}.o"), component="transformer_2"),
    ]
    theirs = load_plain(saved("wan22"))
    theirs.load_lora_weights(path_of(loras[0]), adapter_name="high")
    first_only = plain(theirs, VIDEO)
    theirs.load_lora_weights(path_of(loras[1]), adapter_name="low", load_into_transformer_2=True)
    theirs.set_adapters(["high", "low"], [1.0, 2.0])
    both = plain(theirs, VIDEO)
    assert difference(both, first_only) > 2e-3
    with started(saved("wan22"), model={"loras": loras}, offload=BOTH) as worker:
        assert difference(generate(worker, VIDEO, lora=[("high", 1.0), ("low", 2.0)]), both) <= 1e-4
        assert difference(generate(worker, VIDEO, lora=("high", 1.0)), first_only) <= 1e-4


@pytest.mark.parametrize(
    ("experts", "component", "words"),
    [
        (["transformer"], "transformer2", "Did you mean 'transformer_2'"),
        (["transformer"], "vae", "is no DiT"),
        (["transformer", "transformer_2"], "transformer_2", "Leave its component out"),
    ],
)
def test_a_component_that_cannot_be_honoured_is_refused(experts, component, words, saved, entry):
    tensors = {k: v for expert in experts for k, v in update(f"{expert}.blocks.0.attn1.to_v").items()}
    with pytest.raises(Failure, match=f"^LoraFailed.*{words}"):
        run_preflight(saved("wan22"), [entry("a", tensors, component=component)])


def test_the_warm_up_runs_with_the_default_loras(saved, entry):
    patched = set()

    def note(module, *_):
        patched.update(term.change.rank for terms in getattr(module, "lora_added", ()) for term in terms)

    loras = [
        entry("a", update(f"{ATTENTION}.to_q", rank=3), default=True),
        entry("b", update(f"{ATTENTION}.to_q", rank=5)),
    ]
    with (
        torch.nn.modules.module.register_module_forward_hook(note),
        started(saved("flux"), model={"loras": loras}),
    ):
        assert patched == {3}


def test_loras_are_on_the_device_only_while_their_request_runs(saved, entry):
    loras = [entry(f"n{n}", update(f"{ATTENTION}.to_q", rank=512), default=n == 0) for n in range(4)]
    size, held = 2 * 512 * WIDTH * 4, {}
    for count in (0, 4):
        accelerator = {"type": "emulated", "memoryBudget": "1Gi"}
        platform = open_platform(spec_for(saved("flux"), accelerator).accelerator)
        fields = {"model": {"loras": loras[:count]}, "serving": {"defaults": {"size": "32x32"}}}
        with started(saved("flux"), accelerator, platform, **fields) as worker:
            idle, memory = platform.memory().held(), platform.memory()
            worker.runner.on_step = lambda m=memory, count=count: held.__setitem__(count, m.held())
            generate(worker, lora=[("n1", 1.0), ("n2", 1.0)][:count])
            assert memory.held() == idle
            held[count, "idle"], held[count, "measured"] = idle, worker.report().budget.activation_bytes
    assert held[4, "idle"] == held[0, "idle"]
    assert held[4] - held[0] == 2 * (size + 4)  # Each has one scale in float32.
    assert held[4, "measured"] - held[0, "measured"] >= 4 * size


def test_the_plan_counts_all_loras_on_the_host_and_the_largest_stack_on_the_device(saved, entry):
    fused = "lora_unet_double_blocks_0_img_attn_qkv"
    loras = [
        entry(f"r{rank}", {k: v.half() for k, v in kohya(fused, outputs=3 * WIDTH, rank=rank).items()})
        for rank in (2, 8, 4)
    ]
    per_rank = (1 + 3) * WIDTH * 4  # The three layers share one factor. Both are held in float32.
    fields = {"serving": {"limits": {"maxLoras": 2}}, "parallel": {"dataParallelSize": 2}}
    without, plan = (plan_of(saved("flux"), each, **fields) for each in ([], loras))
    assert plan.device_bytes - without.device_bytes == (8 + 4) * per_rank
    assert plan.host_bytes - without.host_bytes == 2 * 14 * per_rank
    assert HostEstimate.of(plan).least_bytes - HostEstimate.of(without).least_bytes == 2 * 14 * per_rank
    defaults = plan_of(saved("flux"), [lora | {"default": True} for lora in loras], **fields)
    assert defaults.device_bytes - without.device_bytes == 14 * per_rank


@pytest.mark.exhaustive
def test_compiled_stacks_share_graphs_and_run_uncompiled_past_the_limit(saved, entry, monkeypatch):
    compile_for_real, folder = torch.compile, saved("flux")
    monkeypatch.setattr(torch, "compile", lambda *a, **k: compile_for_real(*a, **k, backend="eager"))
    first_block = lambda self, blocks, undo, real=compilation.Compiler.wrap: real(self, blocks[:1], undo)  # noqa: E731
    monkeypatch.setattr(compilation.Compiler, "wrap", first_block)
    monkeypatch.setattr(compilation, "_MAX_GRAPHS", 4)
    loras = [entry(f"n{n}", update(f"{ATTENTION}.to_q", rank=max(n, 1) + 1)) for n in range(6)]
    torch.compiler.reset()
    try:
        with started(folder, model={"loras": loras}, offload=BOTH, compile=True) as worker:
            graphs = []
            alone = [[(lora["name"], 1.0 - n / 10)] for n, lora in enumerate(loras[1:4])]
            for choices in alone + [[(lora["name"], 0.3) for lora in loras[:n]] for n in range(2, 7)]:
                image = generate(worker, lora=choices)
                assert difference(image, plain_stack(folder, loras, choices)) <= 1e-4, choices
                graphs.append(worker.lanes.counters()["compilations"])
    finally:
        torch.compiler.reset()
    assert graphs[0] == graphs[2] < graphs[3] < graphs[-1] == 4, graphs


def narrower():
    return update(f"{ATTENTION}.to_q", inputs=8, outputs=8)


class TestThePreflight:
    @pytest.mark.parametrize(
        ("family", "makers"),
        [
            ("flux", [flux_from_kohya, flux_from_xlabs, with_norms]),
            ("sdxl", [sdxl_from_kohya]),
            ("wan21", [wan_from_comfyui]),
            ("qwen-image", [qwen_from_musubi]),
        ],
    )
    def test_it_passes_files_that_fit(self, family, makers, saved, entry):
        run_preflight(saved(family), [entry(make.__name__, make()) for make in makers])

    @pytest.mark.parametrize(
        ("family", "makers"),
        [
            ("flux", [narrower, wan_from_comfyui, sdxl_from_kohya]),
            ("sdxl", [ordinary, flux_from_kohya, wan_from_comfyui]),
            ("wan21", [ordinary, flux_from_kohya, sdxl_from_kohya, qwen_from_musubi]),
            ("qwen-image", [flux_from_xlabs, sdxl_from_kohya, wan_from_comfyui]),
        ],
    )
    def test_it_names_a_lora_for_another_model(self, family, makers, saved, entry):
        for make in makers:
            with pytest.raises(Failure, match=r"^LoraFailed: b \(b.safetensors\).*another model"):
                run_preflight(saved(family), [entry("b", make())])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-10], "truncated"),
        (lambda _: b"<!DOCTYPE html><html><title>401</title></html>", "HTML"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=["truncated", "HTML", "LFS"],
)
def test_plan_and_the_preflight_name_a_damaged_file(damage, cause, saved, entry, tmp_path):
    lora, path = entry("a", ordinary()), tmp_path / "a.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Failure, match=f"^LoraFailed: For the LoRA a: a.safetensors .*{cause}") as caught:
        run_preflight(saved("flux"), [lora])
    error = planned(saved("flux"), model={"loras": [lora]})["error"]
    assert (error["reason"], error["message"]) == ("LoraFailed", caught.value.message)


@pytest.mark.parametrize(
    "name", ["../a.safetensors", "b/../../a.safetensors", "/a.safetensors", "..\\a.safetensors"]
)
def test_a_weight_name_cannot_leave_its_folder(name, tmp_path):
    with pytest.raises(Exception, match="weightName"):
        spec_for(tmp_path, model={"loras": [{"name": "a", "uri": "pvc://c/d", "weightName": name}]})


def test_a_link_is_followed_only_within_its_pvc(saved, tmp_path):
    for folder in ("claim/loras", "claim/blobs", "other"):
        (tmp_path / folder).mkdir(parents=True)
        save_file(ordinary(), tmp_path / folder / "a.safetensors")
    links = {"in": "../blobs", "out": "../../other", "out.safetensors": "../../other/a.safetensors"}
    for name, target in links.items():
        (tmp_path / "claim/loras" / name).symlink_to(target)

    def fetch(weight_name):
        lora = {"name": "a", "uri": "pvc://claim/loras", "weightName": weight_name, "default": True}
        model = spec_for(saved("flux"), model={"loras": [lora]}).model
        return fetcher.fetch(model, Folders(tmp_path, tmp_path), lambda _: None).loras[0].path

    assert fetch("in/a.safetensors").samefile(tmp_path / "claim/blobs/a.safetensors")
    for name in ("out/a.safetensors", "out.safetensors"):
        with pytest.raises(Failure, match="leads out of its claim"):
            fetch(name)


def test_clients_choose_loras_over_http(saved, entry, tmp_path):
    folder, name = saved("flux"), "4-steps/My Style (v2).safetensors"
    (tmp_path / "4-steps").mkdir()
    save_file(update(f"{ATTENTION}.to_v"), tmp_path / name)
    loras = [entry("b", update(f"{ATTENTION}.to_out.0"), scale=0.7), entry("c", ordinary())]
    fast = {"name": "fast", "uri": f"file://{tmp_path}", "weightName": name, "default": True, "scale": 0.5}
    spec = {
        "model": {"uri": f"file://{folder}", "loras": [fast, *loras]},
        "accelerator": {"type": "emulated"},
        "serving": {"limits": {"maxLoras": 2}},
    }
    loras.append({"name": "fast", "uri": f"file://{tmp_path / name}"})
    size = f"{PICTURE['width']}x{PICTURE['height']}"
    body = {k: v for k, v in PICTURE.items() if k in ("prompt", "num_inference_steps", "guidance_scale")}
    body |= {"size": size, "seed": 7}
    extra = {k: v for k, v in PICTURE.items() if k not in (*body, "width", "height")}
    both = [{"name": "b"}, {"name": "fast", "scale": 1.5}]
    with launched(tmp_path, spec, forked=True) as worker:
        http: httpx.Client = worker.ready().http

        def post(lora):
            return http.post("/v1/images/generations", json=body | {"lora": lora, "extra_params": extra})

        for lora, choices in [
            (None, [("fast", 0.5)]),
            ([], []),
            ({"name": "b"}, [("b", 0.7)]),
            (both, [("b", 0.7), ("fast", 1.5)]),
        ]:
            image = pixels_of(post(lora).raise_for_status().json()["data"][0]["b64_json"])
            assert levels_apart(image, plain_stack(folder, loras, choices)[0]) <= 1, lora

        for lora, param, words in [
            ([{"name": "fsat"}], "lora", "Did you mean 'fast'"),
            ([{"name": "b"}] * 2, "lora", "twice"),
            ([*both, {"name": "c"}], "lora", "maxLoras is 2"),
            ({"name": "b", "scale": "x"}, "lora.scale", "number"),
            ([{"name": "b"}, {"scale": 1}], "lora.1.name", "required"),
        ]:
            reply = post(lora)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
            assert words in reply.json()["error"]["message"]

        PHOTO.save(photo := tmp_path / "photo.png")

        def edit(**fields):
            form = {"prompt": "a", "seed": 7, "num_inference_steps": 2}
            form |= {key: json.dumps(value) for key, value in fields.items()}
            reply = http.post("/v1/images/edits", data=form, files={"image": photo.read_bytes()})
            return reply.raise_for_status().json()["data"][0]["b64_json"]

        assert edit() == edit(lora={"name": "fast"}) == edit(lora=[{"name": "fast", "scale": 0.5}])
        assert len({edit(), edit(lora=[]), edit(lora=both)}) == 3

        (card,) = openai.OpenAI(
            base_url=str(http.base_url.join("/v1")), api_key="-", http_client=http
        ).models.list()
        assert card.loras[:2] == [
            {"name": "fast", "default": True, "scale": 0.5},
            {"name": "b", "default": False, "scale": 0.7},
        ]
        assert "#/$defs" not in http.get("/openapi.json").text
