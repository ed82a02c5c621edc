"""A real worker process, on a loopback port of its own choosing."""

import json
import os
import re
import subprocess
from contextlib import contextmanager

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.specs import resource
from tests.support import BIN, eventually


class Worker:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def connect(self):
        port = eventually(lambda: re.search(r"Listening on 127\.0\.0\.1 port (\d+)", self.log), 60)[1]
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        return self

    def ready(self):
        def serving():
            if self.process.poll() is not None:
                raise RuntimeError(self.log)
            return self.http.get("/readyz").is_success

        self.connect()
        eventually(serving)
        return self

    def draw(self, timeout=120, **fields):
        return self.http.post(
            "/v1/images/generations", json={"prompt": "a red circle"} | fields, timeout=timeout
        )

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            s.value for family in families for s in family.samples if s.name == f"diffusion_worker_{name}"
        )

    def rank(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def last_words(self):
        """The termination message, once the worker has exited by itself."""
        assert self.process.wait(120) == 1, self.log
        return json.loads((self.folder / "termination").read_text())


@contextmanager
def launched(folder, spec, *flags, env=None):
    folder.mkdir(exist_ok=True)
    (folder / "manifest.json").write_text(json.dumps(resource("toy", spec)))
    command = [BIN / "diffusion-worker", "serve", "-f", folder / "manifest.json", "--port=0", *flags]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*command, f"--termination-log={folder / 'termination'}"],
            stdout=log,
            stderr=log,
            env=os.environ | (env or {}),
        )
    try:
        yield Worker(process, folder)
    finally:
        process.kill()
        process.wait()
