"""What the modular video pipelines need beyond equal outputs: inputs, frame rates and safety checkers."""

import importlib.machinery
import sys
from dataclasses import replace
from types import ModuleType

import diffusers
import numpy as np
import pytest

from diffusion_api.reasons import Failure
from tests.modular_zoo import FAMILIES, load_plain, plain, videos
from tests.modular_zoo.forms import output
from tests.support import levels_apart
from tests.worker.in_process import described, movie, noise, png, served
from tests.zoo import PROMPT

pytestmark = pytest.mark.slow
FRAMES = [noise(seed) for seed in range(33)]
TEXT = {"prompt": PROMPT, "num_inference_steps": 2}
SHORT = {"size": "32x32", "num_frames": 5, "negative_prompt": "blur"}
STAGES = {"pyramid_num_inference_steps_list": [2, 2, 2]}


def with_checker(name):
    """The family with its setting as it is published."""
    family = FAMILIES[name]
    return replace(family, build=lambda: family.build() | {"enable_safety_checker": True})


def standard_cosmos():
    pipeline = diffusers.Cosmos3OmniPipeline(**videos.cosmos3())
    pipeline.register_to_config(enable_safety_checker=True)
    return pipeline


CHECKED = {"pan2": with_checker("modular-pan2"), "cosmos": with_checker("modular-cosmos3-distilled")}


class Checker:
    """It stands in for the guardrails, whose weights are gated."""

    videos = 0

    @classmethod
    def from_pretrained(cls):
        return cls()

    def to(self, device):
        return self

    def check_text_safety(self, prompt):
        return "forbidden" not in prompt

    def check_video_safety(self, frames):
        Checker.videos += 1
        return frames


def install_checker(name, class_path, monkeypatch):
    monkeypatch.setattr(class_path, Checker)
    package = ModuleType(f"{name}_guardrail")
    package.__spec__ = importlib.machinery.ModuleSpec(package.__name__, None)
    monkeypatch.setitem(sys.modules, package.__name__, package)


@pytest.mark.parametrize("name", CHECKED)
def test_a_pipeline_whose_safety_checker_is_missing_is_refused(name, saved):
    advice = f"{name}_guardrail.*model.disableSafetyChecker: true"
    with pytest.raises(Failure, match=advice), served(saved(CHECKED[name])):
        pass


def test_the_spec_can_switch_a_safety_checker_off(saved, caplog):
    with served(saved(CHECKED["pan2"]), model={"disableSafetyChecker": True}) as worker:
        assert worker.result({}, **SHORT).shape == (5, 32, 32, 3)
    assert "runs without its safety checker" in caplog.text


def test_the_standard_cosmos_has_the_same_choice(saved):
    folder = saved(standard_cosmos)
    with pytest.raises(Failure, match=r"cosmos_guardrail.*model.disableSafetyChecker: true"), served(folder):
        pass
    with served(folder, model={"disableSafetyChecker": True}) as worker:
        assert worker.result({}, **SHORT).shape == (5, 32, 32, 3)


@pytest.mark.exhaustive
def test_no_request_skips_the_checker_of_the_standard_cosmos(saved, monkeypatch):
    install_checker(
        "cosmos", "diffusers.pipelines.cosmos.pipeline_cosmos3_omni.CosmosSafetyChecker", monkeypatch
    )
    with served(saved(standard_cosmos)) as worker:
        assert "unsafe" in worker.refusal({}, prompt="a forbidden boat", **SHORT)
        assert "cannot be set" in worker.refusal({}, extra_params={"enable_safety_check": False}, **SHORT)


@pytest.mark.parametrize("family", ["modular-wan21", "wan21"])
def test_a_pipeline_without_such_a_checker_refuses_the_field(family, saved):
    with (
        pytest.raises(Failure, match="Remove it"),
        served(saved(family), model={"disableSafetyChecker": True}),
    ):
        pass


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param("pan2", "PAN2SafetyChecker", marks=pytest.mark.exhaustive),
        ("cosmos", "CosmosSafetyChecker"),
    ],
)
def test_an_installed_safety_checker_sees_every_prompt_and_video(name, kind, saved, monkeypatch):
    folder = saved(CHECKED[name])
    install_checker(name, f"diffusers.modular_pipelines.{name}.modular_pipeline.{kind}", monkeypatch)
    with served(folder) as worker:
        before = Checker.videos
        worker.result({}, **SHORT)
        assert Checker.videos == before + 1
        assert "unsafe" in worker.refusal({}, prompt="a forbidden boat", **SHORT)


class TestWanKeyFrames:
    NAME = "modular-wan21-flf2v"
    FIRST, LAST = noise(0, (96, 96)), noise(1, (96, 96))

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, saved):
        with served(saved(cls.NAME)) as worker:
            yield worker

    def check(self, worker, side, fields, arguments):
        made = worker.result({"image": png(self.FIRST), "last_image": png(self.LAST)}, **SHORT | fields)
        frames = {"image": self.FIRST.resize(side), "last_image": self.LAST.resize(side)}
        given = (
            TEXT | frames | {"width": side[0], "height": side[1], "num_frames": 5, "negative_prompt": "blur"}
        )
        with pytest.MonkeyPatch.context() as patch:  # Diffusers would swap the sides of the last frame.
            patch.setattr("torchvision.transforms.functional.center_crop", lambda image, _: image)
            assert levels_apart(made, plain(load_plain(worker.folder), given | arguments)) <= 1

    def test_both_frames_are_scaled_to_a_size_of_another_shape(self, worker):
        self.check(worker, (48, 32), {"size": "48x32"}, {})

    def test_sigmas_reach_the_scheduler(self, worker):
        self.check(worker, (32, 32), {"extra_params": {"sigmas": [1, 0.4]}}, {"sigmas": np.array([1, 0.4])})


@pytest.mark.exhaustive
def test_a_schedule_that_the_index_fixes_is_not_offered(saved):
    with served(saved("modular-cosmos3-distilled")) as worker:
        reply = worker.post({}, size="32x32", num_frames=5, num_inference_steps=20, guidance_scale=4)
    assert (reply.status_code, worker.fallbacks) == (200, [])
    assert "num_inference_steps has no effect" in str(reply.headers)
    assert described(reply.content) == (32, 32, 5, 24)


@pytest.mark.exhaustive
def test_the_limits_hold_for_defaults_that_only_the_blocks_code_knows(saved):
    with served(saved("modular-cosmos3"), serving={"limits": {"maxPixels": 4096, "maxFrames": 9}}) as worker:
        assert "limit of 4096" in worker.refusal({}, num_frames=5)
        assert "limit of 9" in worker.refusal({}, size="32x32")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "extra", "message"),
    [
        ("modular-cosmos3-distilled", {"condition_frame_indexes_vision": [0]}, "without video"),
        ("modular-echo", {"memory_position_offset": 3}, "without memory_images"),
        ("modular-ltx2", {"min_seconds": 2}, "cannot be set"),
    ],
)
def test_an_argument_that_the_call_would_not_read_is_refused(name, extra, message, saved):
    with served(saved(name)) as worker:
        assert message in worker.refusal({}, size="32x32", num_frames=9, extra_params=extra)


@pytest.mark.exhaustive
def test_helios_takes_sigmas(saved):
    family, sigmas = FAMILIES["modular-helios"], [0.9, 0.4]
    with served(saved("modular-helios")) as worker:
        ours = output(worker, family, "text2video", sigmas=sigmas)
    theirs = plain(load_plain(worker.folder), family.arguments | {"sigmas": np.array(sigmas)})
    assert levels_apart(ours, theirs) <= 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["modular-ltx-video", "modular-hunyuan-video-15"])
def test_blocks_that_need_a_negative_prompt_run_without_guidance(name, saved):
    family = FAMILIES[name]
    with served(saved(name)) as worker:
        ours = output(worker, family, "text2video", guidance_scale=1)
    # Diffusers fails at a scale of exactly 1.
    theirs = plain(load_plain(worker.folder), family.arguments | {"guidance_scale": 1.0001})
    assert levels_apart(ours, theirs) <= 1


@pytest.mark.exhaustive
def test_helios_continues_a_video_with_the_published_gamma(saved):
    family = replace(FAMILIES["modular-helios-pyramid"], build=lambda: videos.helios_pyramid(gamma=1 / 3))
    asked = {"size": "64x64", "num_frames": 65, "num_inference_steps": None, "extra_params": STAGES}
    with served(saved(family)) as worker:
        reply = worker.post({"video": movie(FRAMES)}, **asked)
    assert (reply.status_code, worker.fallbacks) == (200, []), reply.text
    assert described(reply.content) == (64, 64, 65, 24)


@pytest.mark.exhaustive
class TestWanAnimate2:
    NAME = "modular-wan-animate-2-distilled"

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, saved):
        with served(saved(cls.NAME)) as worker:
            yield worker

    def post(self, worker, image, frames, rate=24, segment=9, **fields):
        files = {"image": png(image), "driving_video": movie(frames, rate)}
        reply = worker.post(files, extra_params={"segment_frame_length": segment}, **fields)
        assert reply.status_code == 200, reply.text
        return described(reply.content)

    def expected(self, saved, frames, **arguments):
        given = TEXT | {"image": FRAMES[0], "width": 32, "height": 32, "segment_frame_length": 9}
        return plain(load_plain(saved(self.NAME)), given | {"driving_video": frames} | arguments)

    @pytest.mark.parametrize(("rate", "count"), [(30, 12), (16, 6)])
    def test_a_driving_video_is_resampled_to_the_models_rate(self, rate, count, worker, saved):
        assert self.post(worker, FRAMES[0], FRAMES[:count], rate, size="32x32") == (32, 32, 9, 24)
        assert levels_apart(worker.made, self.expected(saved, FRAMES[:count], driving_video_fps=rate)) <= 1

    def test_a_video_of_under_half_a_segment_is_mirrored_to_fill_it(self, worker, saved):
        self.post(worker, FRAMES[0], FRAMES[:5], segment=13, size="32x32")
        mirrored = [FRAMES[n] for n in (0, 1, 2, 3, 4, 4, 3, 2, 1, 0, 0, 1, 2)]
        assert levels_apart(worker.made, self.expected(saved, mirrored, segment_frame_length=13)[:5]) <= 1

    def test_the_output_has_the_shape_of_the_image_and_not_of_the_driving_video(self, saved):
        with served(saved(self.NAME), serving={"defaults": {"size": "48x48"}}) as worker:
            assert self.post(worker, noise(0, (50, 101)), [noise(1, (64, 32))] * 5, segment=5)[:2] == (32, 64)

    def test_a_size_whose_square_root_falls_short_is_made(self, worker):
        assert int(np.sqrt(112 * 144 / (144 / 112))) < 112
        assert self.post(worker, FRAMES[0], FRAMES[:5], segment=5, size="112x144")[:2] == (112, 144)
