"""The zoo covers the installed diffusers' modular pipelines, and the manual lists it."""

from pathlib import Path

import diffusers
import pytest
from diffusers import modular_pipelines

from tests.modular_zoo import FAMILIES

PAGE = Path(__file__).parents[1] / "docs/models.md"
NOTICE = "<!-- The rest is generated from tests/modular_zoo by `make generate`. Do not edit. -->\n"


def blocks_of(pipeline):
    return getattr(diffusers, getattr(modular_pipelines, pipeline).default_blocks_name)


def rows_of(pipeline):
    return [family for family in FAMILIES.values() if family.pipeline == pipeline]


def test_every_modular_pipeline_that_makes_images_or_video_has_a_builder():
    classes = {name for name in dir(modular_pipelines) if name.endswith("ModularPipeline")}
    left = classes - {"ModularPipeline"} - {family.pipeline for family in FAMILIES.values()}
    made = {name: {output.name for output in blocks_of(name)().outputs} for name in left}
    assert "FluxModularPipeline" in classes
    assert [name for name, outputs in made.items() if outputs & {"images", "videos"}] == []


@pytest.mark.parametrize("pipeline", sorted({family.pipeline for family in FAMILIES.values()}))
def test_every_workflow_is_served_or_has_a_cause(pipeline):
    listed = {name for family in rows_of(pipeline) for name in family.workflows | family.unserved}
    assert set(blocks_of(pipeline)._workflow_map or ()) <= listed


def test_the_manual_lists_every_family(request):
    lines = ["| Family | Pipeline | Workflows that match |", "|---|---|---|"]
    causes = {}
    for family in FAMILIES.values():
        named = [
            f"`{name}`"
            for name in family.workflows
            if name in (blocks_of(family.pipeline)._workflow_map or ())
        ]
        lines.append(f"| {family.title} | `{family.pipeline}` | {', '.join(named) or 'It names none.'} |")
        for name, cause in family.unserved.items():
            if not any(name in other.workflows for other in rows_of(family.pipeline)):
                causes.setdefault((family.title, cause), []).append(f"`{name}`")
    lines += ["", "These workflows are not served:", "", "| Family | Workflows | Cause |", "|---|---|---|"]
    lines += [f"| {title} | {', '.join(names)} | {cause} |" for (title, cause), names in causes.items()]
    page = "\n".join([PAGE.read_text().partition(NOTICE)[0] + NOTICE, *lines, ""])
    if request.config.getoption("--write-model-table"):
        PAGE.write_text(page)
    assert PAGE.read_text() == page, "docs/models.md is stale: run `make generate`"
