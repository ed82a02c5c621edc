"""Whatever `/v1/models` offers works, or gets a 400: a seeded sweep of odd requests over the families."""

import json

import pytest

from diffusion_worker.pipelines.trials import RESIZING
from tests import input_pipelines, zoo
from tests import unusual_pipelines as unusual
from tests.worker.in_process import served
from tests.worker.odd_requests import draw

pytestmark = pytest.mark.slow
OTHERS = (
    unusual.stable_diffusion,
    unusual.chroma,
    unusual.auraflow,
    unusual.lumina2,
    unusual.sdxl_controlnets,
    input_pipelines.wan_vace,
)
FAMILIES = {name: name for name in zoo.FAMILIES} | {build.__name__: build for build in OTHERS}


def sweep(folder, seeds):
    """The status of each request, and a description of each that got neither a 200 nor a 400."""
    statuses, failures = [], []
    with served(folder, offload=None, serving={"limits": {"maxPixels": 256 * 256}}) as model:
        card = model.card()
        for seed in seeds:
            route, fields, files = draw(card, seed)
            # A tiny VAE makes so many tokens of a pipeline's own size that one request would take minutes.
            offered = next(iter(card["tasks"].values()))["extra_params"]
            fields["extra_params"] |= {name: value for name, value in RESIZING.items() if name in offered}
            if files:
                parts = [(name, ("upload", file)) for name, sent in files.items() for file in sent]
                form = fields | {"extra_params": json.dumps(fields["extra_params"])}
                reply = model.http.post(route, data=form, files=parts)
            else:
                reply = model.http.post(route, json=fields)
            statuses.append(reply.status_code)
            if reply.status_code not in (200, 400):
                failures.append(f"{fields | {'prompt': fields['prompt'][:20]}} {list(files)}: {reply.text}")
    print(f"{len(statuses)} requests: {statuses.count(200)} served, {len(failures)} failed")
    return statuses, failures


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample("sdxl", "chroma", "ltx-video")
def test_an_odd_request_is_served_or_refused(family, saved):
    statuses, failures = sweep(saved(FAMILIES[family]), range(40))
    assert not failures, "\n".join(failures)
    assert statuses.count(200) >= 8, "refusing everything would pass too"
