"""Uploaded sound is decoded from the usual formats, and converted to what a pipeline takes."""

import io
import wave

import av
import numpy as np
import pytest

from diffusion_api.spec import Limits
from diffusion_worker.media import audio_files, encoding
from diffusion_worker.media.values import Sound, SoundFormat, VideoWithSound
from diffusion_worker.request_error import RequestError
from tests.sound_files import audio_file, sine, soundtrack_of

STEREO = sine(1, 48_000, (440, 1000))


def read(data, seconds=10):
    return audio_files.read_sound(io.BytesIO(data), "audio", Limits(), seconds)


def pitches(sound):
    spectra = np.abs(np.fft.rfft(sound.samples))
    return [round(each.argmax() / sound.seconds, -1) for each in spectra]


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("wav", "pcm_s24le"),
        ("wav", "pcm_u8"),
        ("wav", "pcm_f32le"),
        ("aiff", "pcm_s16be"),
        ("mp3", "libmp3lame"),
        ("flac", "flac"),
        ("ipod", "aac"),
        ("adts", "aac"),
        ("ogg", "libopus"),
        ("webm", "libopus"),
    ],
)
def test_each_format_keeps_its_pitch_length_and_loudness(container, codec):
    sound = read(audio_file(STEREO, 48_000, container, codec))
    assert (sound.rate, pitches(sound)) == (48_000, [440, 1000])
    assert sound.seconds == pytest.approx(1, abs=0.05)
    assert sound.samples.std() == pytest.approx(STEREO.std(), rel=0.1)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100, 96_000])
def test_resampling_gives_the_same_wave_at_the_wanted_rate(rate):
    converted = audio_files.convert(read(audio_file(sine(1, rate), rate)), SoundFormat(16_000))
    assert converted.samples.shape == (1, 16_000)
    np.testing.assert_allclose(converted.samples[:, 100:-100], sine(1, 16_000)[:, 100:-100], atol=2e-3)


def test_mono_is_the_mean_of_the_channels():
    converted = audio_files.convert(Sound(STEREO, 48_000), SoundFormat(48_000, is_mono=True))
    np.testing.assert_allclose(converted.samples[0], (STEREO[0] + STEREO[1]) / 2)


def test_a_few_samples_can_be_resampled():
    assert audio_files.convert(Sound(STEREO[:, :6], 48_000), SoundFormat(16_000)).samples.shape == (2, 2)


def test_surround_sound_becomes_stereo_and_is_not_clipped():
    loud = np.repeat(sine(1, 8000) * 1.9, 6, axis=0)
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((6, 2, 8000, 0, "NONE", ""))
        file.writeframes((loud.T * 2**15).astype("<i2").tobytes())
    np.testing.assert_allclose(read(buffer.getvalue()).samples, loud[:2] / loud.max(), atol=1e-3)


def test_a_file_that_changes_its_rate_halfway_is_read_whole():
    parts = [audio_file(sine(1, rate), rate, "adts", "aac") for rate in (48_000, 24_000)]
    assert read(b"".join(parts)).seconds == pytest.approx(2, abs=0.15)


def test_only_the_seconds_that_are_asked_for_are_read():
    assert read(audio_file(STEREO, 48_000), seconds=0.25).samples.shape == (2, 12_000)


def test_a_songs_cover_does_not_make_it_a_video():
    with av.open(buffer := io.BytesIO(), "w", format="mp3") as file:
        track, cover = file.add_stream("libmp3lame", rate=48_000), file.add_stream("png")
        cover.width, cover.height, cover.pix_fmt = 8, 8, "rgb24"
        file.mux([*cover.encode(av.VideoFrame(8, 8, "rgb24")), *cover.encode()])
        file.mux([*track.encode(audio_files.as_frame(Sound(STEREO, 48_000))), *track.encode()])
    assert not audio_files.has_pictures(buffer, "references", Limits())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is not a whole WAV"),
        (b"Some words.", "is not a whole WAV"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nabsent.ts\n", "is not a whole WAV"),
        (audio_file(STEREO, 48_000, "ipod", "aac")[:2000], "is not a whole WAV"),
        (audio_file(sine(1, 100, (10,)), 100), "has a sample rate of 100 Hz"),
        (audio_file(STEREO * np.nan, 48_000, codec="pcm_f32le"), "has samples that are not finite"),
    ],
    ids=["empty", "text", "playlist", "cut", "rate", "nan"],
)
def test_a_bad_file_is_refused_with_its_cause(data, message):
    with pytest.raises(RequestError, match=f"audio {message}") as raised:
        read(data)
    assert raised.value.status == 400


@pytest.mark.parametrize("rate", [16_000, 32_000, 44_100])
def test_a_click_is_heard_when_its_frame_is_shown(rate):
    samples = np.zeros((2, 3 * rate), np.float32)
    samples[1, rate : rate + rate // 1000] = 0.9
    mp4 = encoding.encode_video(VideoWithSound(np.zeros((48, 16, 16, 3), np.uint8), samples, rate), 24)
    heard, start = soundtrack_of(mp4)
    with av.open(io.BytesIO(mp4)) as file:
        shown = list(file.decode(video=0))[24].time
    assert start + np.argmax(heard[1] > 0.4) / 48_000 == pytest.approx(shown, abs=0.001)
    assert np.abs(heard[0]).max() < 0.05
    assert heard.shape[1] / 48_000 == pytest.approx(2, abs=0.03)
