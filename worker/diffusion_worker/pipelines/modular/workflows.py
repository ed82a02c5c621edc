"""Decides which of a modular pipeline's workflows are offered, and which components they need.

It reads no file, so the sources can ask before anything is downloaded.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from diffusion_api.reasons import Failure, Reason
from diffusion_api.validation import suggest
from diffusion_worker.compat import diffusers_compat
from diffusion_worker.pipelines import annotations
from diffusion_worker.pipelines.adapter import ExpectedComponent
from diffusion_worker.pipelines.facts import modular_blocks
from diffusion_worker.pipelines.modular import blocks as block_tree
from diffusion_worker.pipelines.modular import upsampling
from diffusion_worker.pipelines.modular.inputs import Declared, Inputs, can_be_given
from diffusion_worker.weights.single_file.inspection import SAFETY_CHECKER

_ONLY_WORKFLOW = "default"  # The name for all of a pipeline that declares no workflows.


@dataclass(frozen=True)
class Workflow:
    """One path through the blocks. A workflow that has alternative triggers has one of these for each."""

    name: str
    given: Mapping[str, Any]  # The inputs that select it. True stands for any value.
    path: Any  # Its blocks, in one sequence.
    declared: Declared
    needs: frozenset[str]  # The components that must be loaded for it.

    @property
    def fixed(self) -> dict[str, Any]:
        """The inputs that select it by their value."""
        return {name: value for name, value in self.given.items() if value is not True}

    @property
    def unreachable_by(self) -> list[str]:
        """The inputs that it needs, and that no request can carry."""
        required = (name for name, each in self.declared.items() if each.default is each.empty)
        needed = dict.fromkeys((*self.given, *required))
        return [name for name in needed if name in self.declared and not can_be_given(self.declared[name])]


@dataclass(frozen=True)
class Offer:
    """What a deployment serves of one modular pipeline."""

    pipeline_class: Any
    blocks: Any  # Never run. Each built pipeline has a copy.
    index: Mapping[str, Any]
    inputs: Inputs
    workflows: tuple[Workflow, ...]
    withheld: tuple[tuple[Workflow, str], ...]  # The other workflows, each with why it is not offered.
    flags: Mapping[str, str | None]  # Each opt-in flag, with why a request cannot set it, if it cannot.
    components: Mapping[str, ExpectedComponent]  # What is fetched and loaded.

    @cached_property
    def outputs(self) -> frozenset[str]:
        return frozenset(self.blocks.output_names)

    @cached_property
    def needs_length(self) -> bool:
        """Whether some workflow has no default of its own for num_frames."""
        taken = (each for workflow in self.workflows for each in workflow.path.inputs)
        return any(each.name == "num_frames" and each.required for each in taken)

    @cached_property
    def lacks(self) -> frozenset[str]:
        """The blocks' components that are not loaded."""
        return frozenset(self.blocks.component_names) - self.components.keys()

    @cached_property
    def stand_ins(self) -> dict[str, Any]:
        """The arguments that take the place of an optional component that is absent."""
        tables = (table for name, table in modular_blocks.WITHOUT_COMPONENT.items() if name in self.lacks)
        return {name: value for table in tables for name, value in table.items()}

    @cached_property
    def fixed(self) -> dict[str, Any]:
        """The arguments that every offered workflow is selected by, and that no request can change."""
        first, *others = self.workflows
        flags = {name: True for name in first.given if name in self.inputs.flags}
        return {
            name: value
            for name, value in (first.fixed | flags).items()
            if all(each.given.get(name) == value for each in others)
        }

    @property
    def makes(self) -> Literal["images", "video"]:
        single_frames = all(each.fixed.get("num_frames") == 1 for each in self.workflows)
        return "images" if single_frames or "videos" not in self.outputs else "video"


def offer(
    index: Mapping[str, Any], class_name: str | None, asked: Sequence[str], present: Collection[str]
) -> Offer:
    """`class_name` and `asked` are the spec's. `present` are the components that the index or the spec gives.

    Raises a Failure if nothing can be served, or not all that is asked for.
    """
    pipeline_class, blocks = block_tree.resolve(index, class_name)
    title = pipeline_class.__name__
    _check_servable(title, blocks)
    upsampling.drop_absent(blocks, present)
    inputs = Inputs(blocks)
    declared = list(_workflows(blocks, inputs))
    flags = _flags(blocks, inputs, declared)
    named = _check_names(title, asked, declared, flags)
    offered, withheld = [], []
    for workflow in declared:
        if named and workflow.name not in named:
            withheld.append((workflow, "model.workflows leaves it out"))
        elif not (failure := _obstacle(title, workflow, present)):
            offered.append(workflow)
        elif named:
            raise failure
        else:
            withheld.append((workflow, _lack(workflow, present)))
    if not offered:
        nearest = min(declared, key=lambda each: (bool(each.unreachable_by), len(each.needs - set(present))))
        raise _obstacle(title, nearest, present) or AssertionError(title)
    needed = {name for workflow in offered for name in workflow.needs}
    for flag in flags.keys() & asked:
        if missing := sorted(flags[flag] - set(present)):
            raise _missing(f"{title}'s {flag}", missing)
        needed |= flags[flag]
    usable = {name for workflow in offered for name in workflow.path.component_names}
    usable -= {SAFETY_CHECKER, *(name for names in flags.values() for name in names)}
    components = {
        name: ExpectedComponent(name in needed, _accepted_classes(blocks, name))
        for name in blocks.component_names
        if name in needed or (name in usable and name in present)
    }
    refusals = {flag: None if flag in asked else _flag_refusal(flag, flags[flag]) for flag in flags}
    return Offer(pipeline_class, blocks, index, inputs, tuple(offered), tuple(withheld), refusals, components)


def _check_servable(title: str, blocks: Any) -> None:
    if {"images", "videos"}.isdisjoint(made := blocks.output_names):
        product = "audio only" if any("audio" in name for name in made) else "no pixels"
        message = f"{title} makes {product}, and the API serves images and video."
        raise Failure(Reason.PIPELINE_UNSUPPORTED, message)


def _workflows(blocks: Any, inputs: Inputs) -> Iterator[Workflow]:
    flagged = (name for names in modular_blocks.FLAGGED_COMPONENTS.values() for name in names)
    optional = {SAFETY_CHECKER, *flagged, *modular_blocks.OPTIONAL_COMPONENTS.get(blocks.model_name, ())}
    for name, choices in (diffusers_compat.declared_workflows(blocks) or {_ONLY_WORKFLOW: {}}).items():
        for given in choices if isinstance(choices, tuple) else [choices]:
            path = blocks.get_execution_blocks(**given)
            # A trigger need not be an input of the blocks that it selects.
            declared = inputs.of(path)
            # Without num_frames, a block may work one out, and that path then does not list it.
            triggers = {*given, *({"num_frames"} & inputs.triggers)} - declared.keys()
            declared |= {name: each for name, each in inputs.of(blocks).items() if name in triggers}
            yield Workflow(name, given, path, declared, _loaded_components(path) - optional)


def _loaded_components(path: Any) -> frozenset[str]:
    """The components that have files. The blocks make the others themselves."""
    specs = path.expected_components
    return frozenset(each.name for each in specs if each.default_creation_method == "from_pretrained")


def _flags(blocks: Any, inputs: Inputs, workflows: Sequence[Workflow]) -> dict[str, frozenset[str]]:
    """The flags that select no workflow, each with the components that only it uses."""
    taken = blocks.input_names
    flags = {flag: names for flag, names in modular_blocks.FLAGGED_COMPONENTS.items() if flag in taken}
    plain = {name for workflow in workflows for name in workflow.path.component_names}
    for flag in (flag for flag in inputs.flags if not any(flag in each.given for each in workflows)):
        paths = (blocks.get_execution_blocks(**each.given, **{flag: True}) for each in workflows)
        flags[flag] = frozenset(name for path in paths for name in _loaded_components(path)) - plain
    return flags


def _check_names(
    title: str, asked: Sequence[str], workflows: Sequence[Workflow], flags: Collection[str]
) -> set[str]:
    """Returns those of model.workflows that are workflows, and not flags."""
    known = [*dict.fromkeys(each.name for each in workflows), *flags]
    for name in (name for name in asked if name not in known):
        message = f"model.workflows: {title} has no {name}. {suggest(name, known)}"
        raise Failure(Reason.PIPELINE_UNSUPPORTED, message)
    return set(asked) - set(flags)


def _obstacle(title: str, workflow: Workflow, present: Collection[str]) -> Failure | None:
    subject = title if workflow.name == _ONLY_WORKFLOW else f"{title}'s workflow {workflow.name}"
    if names := workflow.unreachable_by:
        message = f"{subject} needs {' and '.join(names)}, which no request can carry."
        return Failure(Reason.PIPELINE_UNSUPPORTED, message)
    missing = sorted(workflow.needs - set(present))
    return _missing(subject, missing) if missing else None


def _missing(subject: str, names: Sequence[str]) -> Failure:
    message = (
        f"{subject} needs {' and '.join(names)}, which the model lacks. Add it to the index, or for a model "
        f"with weights set model.components.{names[0]}.uri."
    )
    return Failure(Reason.CHECKPOINT_FILE_MISSING, message, names[0])


def _lack(workflow: Workflow, present: Collection[str]) -> str:
    missing = sorted(workflow.needs - set(present))
    return f"the model has no {' or '.join(missing)}" if missing else "no request can carry its inputs"


def _flag_refusal(flag: str, components: Collection[str]) -> str | None:
    names = " and ".join(sorted(components))
    return f"needs {names}, which is loaded only if model.workflows lists {flag}." if components else None


def _accepted_classes(blocks: Any, name: str) -> tuple[type, ...]:
    specs = (spec for step in block_tree.steps(blocks) for spec in step.expected_components)
    hints = (spec.type_hint for spec in specs if spec.name == name)
    return tuple(dict.fromkeys(kind for hint in hints for kind in annotations.model_classes(hint)))
