"""Sounds as [channel, sample], and files that hold them."""

import io

import av
import numpy as np


def sine(seconds, rate, pitches=(440,)):
    """One pitch in each channel, in levels that a 16-bit file holds exactly."""
    times = np.arange(round(seconds * rate)) / rate
    waves = np.sin(2 * np.pi * np.array(pitches)[:, None] * times)
    return ((waves * 2**14).round() / 2**15).astype(np.float32)


def audio_file(samples, rate, container="wav", codec="pcm_s16le", frames=(), fps=24):
    """A sound file, or with `frames` a video that has the sound. By default both are lossless."""
    layout = "mono" if len(samples) == 1 else "stereo"
    with av.open(buffer := io.BytesIO(), "w", format=container) as file:
        track = file.add_stream(codec, rate=rate, layout=layout)
        if frames:
            video = file.add_stream("png", rate=fps)
            (video.width, video.height), video.pix_fmt = frames[0].size, "rgb24"
            for image in (*frames, None):
                file.mux(video.encode(image and av.VideoFrame.from_image(image)))
        sound = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), format="fltp", layout=layout)
        sound.sample_rate, sound.pts = rate, 0
        file.mux([*track.encode(sound), *track.encode()])
    return buffer.getvalue()


def soundtrack_of(mp4):
    """The samples of a reply, and the time of the first."""
    with av.open(io.BytesIO(mp4)) as file:
        parts = list(file.decode(audio=0))
    return np.concatenate([part.to_ndarray() for part in parts], axis=1), parts[0].time
