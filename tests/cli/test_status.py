"""diffusionctl status, against a kubectl that plays back answers. A cluster test uses the real one."""

import json
import sys

import pytest
from typer.testing import CliRunner

from diffusion_cli import status
from diffusion_cli.__main__ import app

KUBECTL = f"""#!{sys.executable} -S
import json, pathlib, sys
folder = pathlib.Path(__file__).parent
(folder / "arguments").write_text(json.dumps(sys.argv[1:]))
answer, *later = json.loads((folder / "answers").read_text())
(folder / "answers").write_text(json.dumps(later or [answer]))
sys.exit(answer) if isinstance(answer, str) else print(json.dumps(answer))
"""


def state(kind, message="m", observed=2):
    condition = {"type": kind, "status": "True", "reason": "R", "message": message}
    condition |= {"observedGeneration": observed, "lastTransitionTime": "2026-01-01T00:00:00Z"}
    return {
        "metadata": {"generation": 2},
        "status": {"observedGeneration": observed, "conditions": [condition]},
    }


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "kubectl").write_text(KUBECTL)
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(status, "_POLL_SECONDS", 0)

    def invoke(answers, *arguments):
        (tmp_path / "answers").write_text(json.dumps(answers))
        return CliRunner().invoke(app, ["status", *arguments])

    return invoke


def test_a_watch_prints_each_change_once_and_outlasts_an_old_verdict_and_an_outage(run):
    answers = [
        state("Ready", observed=1),
        state("Reconciling"),
        "refused",
        state("Reconciling"),
        state("Ready"),
    ]
    result = run(answers, "a", "--watch")
    assert (result.exit_code, result.stdout.count("a: 0 of 0 workers ready")) == (0, 3)
    assert "has not yet seen generation 2" in result.stdout


@pytest.mark.parametrize(
    ("answers", "flags", "words"),
    [
        ([state("Stalled", "mend \x1b[2Jit")], [], "mend  [2Jit"),
        ([state("Reconciling"), state("Stalled")], ["-w"], "Stalled"),
        ([state("Reconciling")], ["-w", "--timeout=0"], "not Ready after 0 seconds"),
        ([state("Reconciling"), "Error from server (NotFound)"], ["-w"], "NotFound"),
        ([{"items": []}], [], "did not answer with one"),
    ],
)
def test_trouble_exits_with_1(answers, flags, words, run):
    result = run(answers, "a", *flags)
    assert (result.exit_code, words in result.output) == (1, True), result.output


def test_a_name_is_never_an_option_and_a_missing_kubectl_is_named(run, tmp_path):
    run([state("Ready")], "-n", "-A", "--", "--all")
    arguments = json.loads((tmp_path / "arguments").read_text())
    assert ("--namespace=-A" in arguments, arguments[-3], arguments[-1]) == (True, "--", "--all")
    (tmp_path / "kubectl").unlink()
    assert "kubectl is not on the PATH" in run([], "a").output
