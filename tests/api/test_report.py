import json

import pytest

from diffusion_api import config
from diffusion_api.reasons import Failure
from diffusion_api.report import TERMINATION_BYTES, ComponentReport, Finding, Report
from diffusion_api.spec import Spec
from tests.specs import GATHER, MODEL


@pytest.mark.parametrize("char", ["x", '"', "語", "𝄞"])
def test_the_largest_report_ends_as_valid_json_that_keeps_its_error(char):
    long = char * 5000
    finding = Finding(reason="ShapeMismatch", component=long, message=long, hint=long)
    report = Report(
        stage="Planning",
        error=finding,
        fallback_reasons=[finding] * 64,
        components=[ComponentReport(name=long, backing=long)] * 64,
        **dict.fromkeys(["backend", "platform", "device", "pipeline", "revision"], long),
    )
    text = report.termination_message()
    assert len(text) <= TERMINATION_BYTES
    assert Report.parse(text).error.reason == "ShapeMismatch"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Traceback (most recent call last):",
        "[]",
        '{"stage": "Serving"}',
        '{"stage": "not a code", "fallbackReasons": []}',
        '{"stage": "Serving", "fallbackReasons": [], "version": 2}',
        '{"stage": "Serving", "fallbackReasons": [], "pad": "%s"}' % ("x" * 300_000),
        "[" * 10_000,
    ],
    ids=range(8),
)
def test_a_garbled_report_is_no_report(text):
    assert Report.parse(text) is None


def test_a_newer_workers_report_is_read_and_its_text_is_tamed():
    finding = {"reason": "FromTheFuture", "message": "a\x1b[2J\nb"}
    report = Report.parse(json.dumps({"stage": "Serving", "fallbackReasons": [finding], "novel": 1}))
    assert report.fallback_reasons == [Finding(reason="FromTheFuture", message="a [2J b")]


def test_the_worker_config_holds_no_scaling_and_no_defaults():
    spelled = MODEL | {"replicas": 5, "rollout": {"startupTimeoutSeconds": 9}, "cache": {"backend": "none"}}
    expected = '{"name":"a","spec":{"model":{"uri":"hf://owner/name"}},"version":1}'
    assert config.encode("a", Spec.model_validate(spelled)) == expected


def test_the_worker_config_gives_the_kubelet_nothing_to_expand():
    spec = Spec.model_validate({"model": {"uri": "pvc://a/$(HF_TOKEN)$$"}, "offload": GATHER})
    text = config.encode("a", spec)
    assert "$" not in text
    name, read = config.decode(text)
    assert (name, read.model, read.offload) == ("a", spec.model, spec.offload)


CONFLICT = MODEL | {"offload": GATHER, "parallel": {"dataParallelSize": 2}, "cache": {"backend": "cache_dit"}}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{", "ConfigUnreadable"),
        (json.dumps({"version": 2, "name": "a", "spec": MODEL}), "ConfigUnreadable"),
        (json.dumps({"version": 1, "name": "a", "spec": CONFLICT}), "AllGatherCacheConflict"),
    ],
)
def test_the_worker_checks_its_config_again(text, reason):
    with pytest.raises(Failure, match=f"^{reason}: "):
        config.decode(text)
