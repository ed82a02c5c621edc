"""Video with sound, audio uploads and mixed references over HTTP, compared with plain diffusers."""

import base64

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines import minimax_h3 as h3
from diffusers.modular_pipelines.echo import encoders as echo_encoders
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition

from diffusion_worker.compat import mel_spectrogram
from tests.modular_zoo import FAMILIES, call_plain, load_plain, sound
from tests.modular_zoo.forms import form_for
from tests.sound_files import audio_file, sine, soundtrack_of
from tests.support import eventually, levels_apart
from tests.worker.in_process import described, movie, noise, png, served
from tests.worker.process import launched

pytestmark = pytest.mark.slow
H3 = {"size": "32x32", "num_inference_steps": 3}
SPEAKER = {"input_reference": png(noise(0, (64, 64)))}
SPEECH = {"size": "64x64", "extra_params": {"num_latent_frames": 8}}
# The number of channels, the samples a second and the frames a second of each family that makes sound.
MADE = {
    "modular-minimax-h3": (2, sound.H3_RATE, 24),
    "modular-pika-h3-flex": (2, sound.H3_RATE, 24),
    "modular-echo": (2, 6000, 25),
    "modular-ltx2": (2, 6000, 24),
    "modular-ltx25": (2, 12_000, 24),
}


def data_url(file):
    return f"data:application/octet-stream;base64,{base64.b64encode(file).decode()}"


def assert_plain(made, pipeline, arguments):
    state = call_plain(pipeline, arguments)
    expected = state.get("audio")[0].numpy().clip(-1, 1)
    assert expected.std() > 0.01
    np.testing.assert_allclose(made.samples, expected, atol=1e-4)
    assert levels_apart(made.frames.astype(int), state.get("videos")[0][: len(made.frames)]) <= 1


@pytest.fixture(scope="module")
def minimax(saved):
    with served(saved("modular-minimax-h3"), serving={"limits": {"maxFrames": 400}}) as worker:
        yield worker


@pytest.fixture(scope="module")
def kandinsky(saved):
    limits = {"maxFrames": 150}
    serving = {"limits": limits, "warmup": {"params": SPEECH["extra_params"]}}
    with served(saved("modular-kandinsky-s2v"), serving=serving) as worker:
        yield worker


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MADE)
def test_each_workflow_gives_the_plain_sound(name, saved):
    family, pipeline = FAMILIES[name], load_plain(saved(name))
    with served(saved(name)) as worker:
        assert worker.card()["sound"]
        for workflow, arguments in family.workflows.items():
            files, fields = form_for(family, workflow)
            mp4 = worker.post(files, **fields).content
            assert_plain(worker.made, pipeline, arguments)
            assert (len(soundtrack_of(mp4)[0]), worker.made.sample_rate, described(mp4)[3]) == MADE[name]


def test_references_keep_their_order_their_frame_rate_and_their_sound(minimax):
    frames, voice = [noise(seed) for seed in range(45)], sine(1.5, sound.H3_RATE, (300, 500))
    files = [
        audio_file(voice[:1], sound.H3_RATE, "flac", "flac"),
        audio_file(voice, sound.H3_RATE, "mov", frames=frames, fps=30),
        png(noise(1, (64, 32))),
        movie(frames[:12], fps=12),
    ]
    references = [
        h3.MiniMaxH3AudioReference(torch.tensor(voice[:1])),
        h3.MiniMaxH3VideoReference(frames, 30, torch.tensor(voice)),
        h3.MiniMaxH3ImageReference(noise(1, (64, 32))),
        h3.MiniMaxH3VideoReference(frames[:12], 12),
    ]
    made = minimax.result({"references": files}, **H3)
    assert len(made.frames) == 124
    assert_plain(made, load_plain(minimax.folder), sound.H3 | sound.STEPS | {"references": references})


@pytest.mark.exhaustive
def test_a_long_reference_is_cut_with_a_warning(minimax):
    voice = sine(20, sound.H3_RATE)
    reply = minimax.post({"references": [png(noise(0)), audio_file(voice, sound.H3_RATE)]}, **H3)
    assert "only the first 5.17 seconds were used" in reply.headers["warning"]
    references = [h3.MiniMaxH3ImageReference(noise(0)), h3.MiniMaxH3AudioReference(torch.tensor(voice))]
    assert_plain(
        minimax.made, load_plain(minimax.folder), sound.H3 | sound.STEPS | {"references": references}
    )


@pytest.mark.exhaustive
def test_a_last_frame_may_come_alone(minimax):
    made = minimax.result({"last_image": png(noise(0))}, **H3)
    assert_plain(made, load_plain(minimax.folder), sound.H3 | sound.STEPS | {"last_image": noise(0)})


def test_seconds_give_that_much_video_and_sound_at_the_models_rate(minimax):
    mp4 = minimax.post({}, seconds=6, **H3).content
    heard, _ = soundtrack_of(mp4)
    assert described(mp4) == (32, 32, 144, 24)
    assert (len(heard), heard.shape[1] / 48_000) == (2, pytest.approx(6, abs=0.03))


def test_the_model_card_gives_the_lengths_and_the_files(minimax):
    card = minimax.card()
    assert (card["frames"], card["sound"]) == ({"min": 120, "max": 345, "step": 1}, True)
    generate = card["tasks"]["generate"]
    assert (generate["defaults"]["fps"], generate["defaults"]["num_frames"]) == (24, 124)
    references = generate["files"]["references"]
    assert (references["type"], references["sample_rate"]) == ("reference", sound.H3_RATE)
    assert set(card["tasks"]["edit"]["files"]) == {"input_reference", "last_image"}


@pytest.mark.parametrize(
    ("files", "fields", "message"),
    [
        ({}, {"fps": 30}, "fps must be 24"),
        ({}, {"num_frames": 119}, "num_frames must be at least 120"),
        ({}, {"num_frames": 346}, "num_frames must be at most 345"),
        ({}, {"seconds": 4}, "seconds must be at least 5"),
        ({}, {"seconds": 15}, "seconds must be at most 14.37"),
        ({"references": [b"Some words."]}, {}, "references is not a whole image, video or audio file"),
        ({"references": [png(noise(0))], "last_image": png(noise(0))}, {}, "cannot be used together with"),
        ({"references": [png(noise(0))], "input_reference": png(noise(0))}, {}, "references cannot be used"),
        ({"references": [audio_file(sine(1, 8000), 8000)]}, {}, "references has only sound"),
        ({"references": [png(noise(0))] * 10}, {}, "has 10 image files, and this model takes at most 9"),
        ({"references": [png(noise(0))] * 13}, {}, "has 13 files, and this model takes at most 12"),
        (
            {"references": [movie([noise(0)] * 2)] * 4},
            {},
            "has 4 video files, and this model takes at most 3",
        ),
        ({"references": [png(noise(0, (33, 8)))]}, {}, "has a file of 33x8. Crop it"),
        ({"references": [movie([noise(0, (8, 40))] * 2)]}, {}, "has a file of 8x40. Crop it"),
        ({"references": [movie([noise(0)] * 148, 24)] * 5}, {}, "references has more video than 4 outputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_minimax_cannot_make_is_refused(minimax, files, fields, message):
    assert message in minimax.refusal(files, **H3 | fields)


@pytest.mark.exhaustive
def test_the_lengths_of_pikas_references_are_checked_before_it_runs(saved):
    short, long = (audio_file(sine(seconds, 8000), 8000) for seconds in (1, 6))
    with served(saved("modular-pika-h3-flex")) as worker:
        refusals = [worker.refusal({"references": [png(noise(0)), *s]}, **H3) for s in ([short], [long] * 3)]
    assert refusals == [
        "references has audio that is shorter than 2 seconds.",
        "references has more than 15 seconds of audio in all. Send less.",
    ]


def test_speech_gives_the_video_its_length_and_stays_as_it_was_uploaded(kandinsky):
    speech = sine(1, 44_100, (300, 500))
    reply = kandinsky.post(SPEAKER | {"audio": audio_file(speech, 44_100)}, **SPEECH)
    assert described(reply.content) == (64, 64, 25, 25)
    np.testing.assert_array_equal(kandinsky.made.samples, speech)
    heard, _ = soundtrack_of(reply.content)
    assert np.abs(heard[:, :48_000] - sine(1, 48_000, (300, 500))).mean() < 0.01
    audio = kandinsky.card()["tasks"]["edit"]["files"]["audio"]
    assert (audio["type"], audio["required"], audio["sample_rate"]) == ("audio", True, 16_000)


def test_speech_may_be_a_data_url_of_a_video(kandinsky):
    video = audio_file(sine(0.4, 16_000), 16_000, "mov", frames=[noise(0)])
    made = kandinsky.result(
        SPEAKER, audio=data_url(video), prompt=None, **SPEECH
    )  # The pipeline has a prompt of its own.
    np.testing.assert_array_equal(made.samples, sine(0.4, 16_000))


WORD = audio_file(sine(0.2, 8000), 8000)


@pytest.mark.parametrize(
    ("audio", "fields", "message"),
    [
        ([], {}, "audio is required"),
        ([WORD, WORD], {}, "audio has 2 files"),
        ([png(noise(0))], {}, "audio is not a whole WAV"),
        ([movie([noise(0)])], {}, "audio holds no sound"),
        ([audio_file(sine(7, 8000), 8000)], {}, "limit of 150 frames at 25 a second. Cut it to 6 seconds."),
        ([audio_file(sine(0.01, 8000), 8000)], {}, "audio is shorter than one frame"),
        ([WORD], {"extra_params": {"num_latent_frames": 129}}, "num_latent_frames must be at most 128"),
        ([WORD], {"size": "2064x64"}, "no side may be above 2048"),
        ([WORD], {"size": "48x80"}, "no side may be below 64"),
        ([WORD], {"prompt": "a" * 4100}, "more than this model's 4096 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_kandinsky_cannot_make_is_refused(kandinsky, audio, fields, message):
    assert message in kandinsky.refusal(SPEAKER | {"audio": audio}, **SPEECH | fields)


def test_the_pipeline_gets_the_files_frame_rate_so_that_the_sound_keeps_time(kandinsky):
    fields = SPEECH | {"fps": 10, "extra_params": SPEECH["extra_params"] | {"fps": 30}}
    reply = kandinsky.post(SPEAKER | {"audio": audio_file(sine(0.5, 8000), 8000)}, **fields)
    assert described(reply.content)[2:] == (5, 10)
    assert "extra_params.fps has no effect beside fps" in reply.headers["warning"]


@pytest.mark.exhaustive
def test_echo_remembers_a_sound_with_each_image(saved, monkeypatch):
    voices, images = [sine(1, 16_000, (pitch, 700)) for pitch in (300, 500)], [noise(0), noise(1)]
    files = {
        "memory_images": [png(image) for image in images],
        "memory_audio_waveforms": [audio_file(voice, 16_000) for voice in voices],
    }
    _, fields = form_for(FAMILIES["modular-echo"], "text2video")
    with served(saved("modular-echo")) as worker:
        made = worker.result(files, **fields)
        silent = worker.result({"memory_images": files["memory_images"]}, **fields)
        assert "one entry per" in worker.refusal(files | {"memory_images": [png(images[0])]}, **fields)
    assert np.abs(made.samples - silent.samples).max() > 1e-3
    encode = mel_spectrogram.without_torchaudio(echo_encoders._encode_audio)
    monkeypatch.setattr(echo_encoders, "_encode_audio", encode)
    memory = {"memory_images": images, "memory_audio_waveforms": list(map(torch.tensor, voices))}
    assert_plain(made, load_plain(saved("modular-echo")), sound.ECHO | memory)


@pytest.mark.exhaustive
def test_a_length_that_the_model_chooses_stays_within_the_limit(saved):
    fields = {"size": "32x32", "extra_params": {"min_seconds": 0.5}}
    with served(saved("modular-ltx25"), serving={"limits": {"maxFrames": 17}}) as worker:
        assert len(worker.result({}, **fields).frames) == 17
        assert len(worker.result({"reference_conditions": [png(noise(0))]}, **fields).frames) == 17
        refusal = worker.refusal({}, size="32x32", extra_params={"max_seconds": 2})
    assert refusal.startswith("extra_params.max_seconds is above this deployment's limit of 17 frames")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "workflow", "frames"),
    [("modular-minimax-h3", "ref2va", 124), ("modular-kandinsky-s2v", "speech2video", 37)],
)
def test_a_worker_with_a_memory_budget_runs_a_job_with_audio(name, workflow, frames, saved, tmp_path):
    files, fields = form_for(FAMILIES[name], workflow)
    spec = {
        "model": {"uri": f"file://{saved(name)}", "dtype": "bfloat16"},
        "accelerator": {"type": "emulated", "memoryBudget": "2Gi"},
        "cache": {"promptEmbeddings": True},
        "compile": False,
        "serving": {"defaults": {"size": fields["size"]}, "warmup": {"params": fields["extra_params"]}},
    }
    uploads = {
        field: [data_url(each) for each in (sent if isinstance(sent, list) else [sent])]
        for field, sent in files.items()
    }
    with launched(tmp_path, spec, forked=True) as worker:
        http = worker.ready().http
        reply = http.post("/v1/videos", json=fields | uploads)
        assert reply.is_success, reply.text
        route = f"/v1/videos/{reply.json()['id']}"
        eventually(lambda: http.get(route).json()["status"] in ("completed", "failed"))
        assert http.get(route).json()["status"] == "completed", worker.log
        mp4 = http.get(f"{route}/content").content
        assert worker.status()["fallbackReasons"] == []
    heard, _ = soundtrack_of(mp4)
    assert described(mp4)[2] == frames
    assert heard.shape[1] / 48_000 == pytest.approx(float(frames / described(mp4)[3]), abs=0.03)


@pytest.mark.exhaustive
def test_references_alone_need_no_length_and_may_come_as_input_reference(saved):
    with served(saved("modular-minimax-h3"), model={"workflows": ["ref2va"]}) as worker:
        made = worker.result({"input_reference": png(noise(0))}, **H3)
        assert worker.refusal({}, **H3).startswith("references is required")
    references = [h3.MiniMaxH3ImageReference(noise(0))]
    assert_plain(
        made, load_plain(saved("modular-minimax-h3")), sound.H3 | sound.STEPS | {"references": references}
    )


@pytest.mark.exhaustive
def test_ltx2_takes_conditions_beside_a_reference_video_at_any_frame_rate(saved):
    frames = [noise(seed) for seed in range(9)]
    _, fields = form_for(FAMILIES["modular-ltx2"], "text2video")
    with served(saved("modular-ltx2")) as worker:
        files = {"conditions": [png(frames[0])], "reference_conditions": [movie(frames)]}
        mp4 = worker.post(files, fps=12, **fields).content
    inputs = {
        "conditions": [LTX2VideoCondition(frames[0])],
        "reference_conditions": [LTX2ReferenceCondition(frames)],
    }
    assert_plain(worker.made, load_plain(worker.folder), sound.LTX2 | inputs | {"frame_rate": 12})
    assert described(mp4)[2:] == (9, 12)
    # The sound's last latent frame is shorter than the others.
    assert worker.made.samples.shape[1] / worker.made.sample_rate == pytest.approx(9 / 12, abs=0.05)
