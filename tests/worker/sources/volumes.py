"""A cache volume of a fixed size, and another pod that uses it."""

import json
import subprocess
import sys
from contextlib import contextmanager
from itertools import count

import huggingface_hub

from diffusion_api.spec import Model
from diffusion_worker.sources import fetcher
from diffusion_worker.sources.base import Folders
from tests.mock_hub import REPO, contents

SIZE = 100_000
WEIGHTS, SHARED = "unet/diffusion_pytorch_model.safetensors", "vae/diffusion_pytorch_model.safetensors"
INDEX = {"unet": ["diffusers", "UNet2DModel"], "vae": ["diffusers", "AutoencoderKL"]}


def version(number):
    return {"model_index.json": json.dumps(INDEX).encode(), WEIGHTS: bytes([number]) * SIZE, SHARED: b"vae"}


class Volume:
    """A cache that each start sees under a new path, so that this process holds no earlier lease."""

    def __init__(self, folder, hub):
        self._paths, self.hub = (folder / f"mount-{n}" for n in count()), hub
        self.path = next(self._paths)
        self.path.mkdir()

    def remount(self):
        self.path = self.path.rename(next(self._paths))
        return self.path

    def start(self, number=None, commit=None, **fields):
        """Returns the commit that a worker serves, after it has been published if it is new."""
        commit = commit or self.hub.publish(version(number))
        model = Model(uri=f"hf://{REPO}" + ("" if number else f"@{commit}"), **fields)
        root = fetcher.fetch(model, Folders(self.path, self.remount()), lambda _: None).root
        assert contents(root).items() >= self.hub.commits[commit].items()
        return commit

    def snapshot(self, commit):
        return self.path / "models--acme--toy/snapshots" / commit

    def commits(self):
        (repository,) = huggingface_hub.scan_cache_dir(self.path).repos
        return {revision.commit_hash for revision in repository.revisions}

    def large_blobs(self):
        return sum(path.stat().st_size == SIZE for path in self.path.glob("*/blobs/*"))


@contextmanager
def another_pod(cache, folder):
    code = (
        "import sys, pathlib; from diffusion_worker.sources import cache_ledger;"
        "cache_ledger.hold(*map(pathlib.Path, sys.argv[1:])); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, cache, folder], **pipes) as pod:
        try:
            assert pod.stdout.readline()
            yield
        finally:
            pod.kill()
