"""The real app in front of a pipeline that runs in this process, which saves starting a rank."""

import io
import json
from contextlib import contextmanager

import av
import numpy as np
from fastapi.testclient import TestClient
from PIL import Image

from diffusion_worker.server.app import create_app
from tests.worker.harness import BOTH, config_for, reasons, started
from tests.worker.warm import warm_supervisor
from tests.zoo import PROMPT


class Served:
    """`made` is the latest result as the rank gave it, before a codec changed it."""

    def __init__(self, folder, rank_worker, fields):
        self.folder, self.made, self.fallbacks = folder, None, reasons(rank_worker)
        self.report = rank_worker.report
        supervisor = warm_supervisor("toy", config_for(folder, **fields), rank_worker.capabilities, folder)

        async def run(params, *_):
            self.made = rank_worker.runner.run(params)
            return self.made

        supervisor.run = run
        self.http = TestClient(create_app(supervisor, None))
        self._route = "/v1/videos/sync" if rank_worker.capabilities.video else "/v1/images/edits"

    def post(self, files, **fields):
        """`files` maps a field to the bytes of a file, or to a list of those."""
        fields = {"prompt": PROMPT, "seed": 7, "num_inference_steps": 2} | fields
        if not files and self._route.endswith("edits"):
            return self.http.post("/v1/images/generations", json=fields)
        data = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in fields.items() if v is not None}
        parts = [
            (f"{field}[]" if isinstance(sent, list) else field, ("upload", one))
            for field, sent in files.items()
            for one in (sent if isinstance(sent, list) else [sent])
        ]
        return self.http.post(self._route, data=data, files=parts)

    def result(self, files, **fields):
        reply = self.post(files, **fields)
        assert reply.status_code == 200, reply.text
        return self.made

    def refusal(self, files, **fields):
        reply = self.post(files, **fields)
        assert reply.status_code == 400, reply.content[:300]
        return reply.json()["error"]["message"]

    def card(self):
        return self.http.get("/v1/models/toy").json()


@contextmanager
def served(folder, offload=BOTH, platform=None, **fields):
    with started(folder, platform=platform, offload=offload, **fields) as rank_worker:
        yield Served(folder, rank_worker, fields)


def noise(seed, size=(32, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def movie(frames, fps=8, container="mov", codec="png", pix_fmt="rgb24", prepare=lambda stream: None):
    """A video file, which by default is lossless."""
    with av.open(buffer := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate=fps)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pix_fmt
        prepare(stream)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_image(frame.convert("RGB"))))
        file.mux(stream.encode())
    return buffer.getvalue()


def described(mp4):
    """The width, the height, the number of frames and the frame rate of a reply."""
    with av.open(io.BytesIO(mp4)) as file:
        stream = file.streams.video[0]
        return stream.width, stream.height, stream.frames, stream.average_rate
