"""Identifies the software that this process runs, for what is kept in a cache and depends on it."""

import hashlib
import json
import sys
from functools import cache
from pathlib import Path

import diffusion_api
import diffusion_worker


@cache
def software_digest() -> str:
    """Python, every installed package, and our own source, which changes more often than its version."""
    packages = sorted({found.name for entry in sys.path for found in Path(entry).glob("*.dist-info")})
    source = hashlib.sha256()
    for package in (diffusion_api, diffusion_worker):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            source.update(path.read_bytes())
    return hashlib.sha256(json.dumps([sys.version, packages, source.hexdigest()]).encode()).hexdigest()
