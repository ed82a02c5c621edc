"""What the modular video pipelines need beyond equal outputs: inputs, frame rates and safety checkers."""

import importlib.machinery
import sys
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest

from diffusion_api.reasons import Failure
from tests.modular_zoo import FAMILIES, load_plain, plain, videos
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


@pytest.mark.parametrize("name", CHECKED)
def test_a_pipeline_whose_safety_checker_is_missing_is_refused(name, saved):
    advice = f"{name}_guardrail.*model.disableSafetyChecker: true"
    with pytest.raises(Failure, match=advice), served(saved(CHECKED[name])):
        pass


def test_the_spec_can_switch_a_safety_checker_off(saved, caplog):
    with served(saved(CHECKED["pan2"]), model={"disableSafetyChecker": True}) as worker:
        assert worker.result({}, **SHORT).shape == (5, 32, 32, 3)
    assert "runs without its safety checker" in caplog.text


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
    folder, package = saved(CHECKED[name]), ModuleType(f"{name}_guardrail")
    package.__spec__ = importlib.machinery.ModuleSpec(package.__name__, None)
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setattr(f"diffusers.modular_pipelines.{name}.modular_pipeline.{kind}", Checker)
    with served(folder) as worker:
        before = Checker.videos
        worker.result({}, **SHORT)
        assert Checker.videos == before + 1
        assert "unsafe" in worker.refusal({}, prompt="a forbidden boat", **SHORT)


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
    def worker(self, saved):
        with served(saved(self.NAME)) as worker:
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
