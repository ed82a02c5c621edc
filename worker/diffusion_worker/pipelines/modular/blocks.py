"""Finds the pipeline class and the blocks that an index names, and walks a tree of blocks."""

from collections.abc import Iterator, Mapping
from typing import Any

import diffusers

from diffusion_api.reasons import Failure, Reason
from diffusion_api.record import clip
from diffusion_api.validation import suggest
from diffusion_worker.compat import diffusers_compat
from diffusion_worker.weights import libraries

_SUFFIX = "ModularPipeline"
_NO_REMOTE_CODE = "Custom blocks are remote code, which a worker never runs."


def resolve(index: Mapping[str, Any], asked: str | None) -> tuple[Any, Any]:
    """The pipeline's class, and new blocks for it. `asked` is model.pipelineClass."""
    if "auto_map" in index:
        raise Failure(Reason.PIPELINE_UNSUPPORTED, f"The index has an auto_map. {_NO_REMOTE_CODE}")
    own = index.get("_class_name")
    name = own if asked in (None, _SUFFIX) else asked
    saved = _saved_blocks(index) if name == own else None
    if name == _SUFFIX and saved:
        name = diffusers_compat.modular_class_name(saved.model_name, index) or name
    found: Any = libraries.stock_class("diffusers", name) if isinstance(name, str) else None
    if not found or not issubclass(found, diffusers.ModularPipeline) or not found.default_blocks_name:
        offered = [each for each in dir(diffusers) if each.endswith(_SUFFIX) and each != _SUFFIX]
        advice = suggest(asked, offered) if asked else _NO_REMOTE_CODE
        message = f"{clip(repr(name), 128)} is no modular pipeline of diffusers {diffusers.__version__}."
        raise Failure(Reason.PIPELINE_UNSUPPORTED, f"{message} {advice}")
    return found, saved or getattr(diffusers, found.default_blocks_name)()


def _saved_blocks(index: Mapping[str, Any]) -> Any:
    """The blocks that the index names, or None if it leaves them to the pipeline's class."""
    if (name := index.get("_blocks_class_name")) is None:
        return None
    found = libraries.stock_class("diffusers", name) if isinstance(name, str) else None
    # diffusers would run the class's default blocks in their place, which may be another model's.
    if not found or not issubclass(found, diffusers.ModularPipelineBlocks):
        message = f"{clip(repr(name), 128)} are no blocks of diffusers {diffusers.__version__}."
        raise Failure(Reason.PIPELINE_UNSUPPORTED, f"{message} {_NO_REMOTE_CODE}")
    # A pipeline that was saved with one workflow names a base class, which has no blocks.
    return found() if getattr(found, "block_classes", None) else None


class WrappedStep:
    """Takes a step's place in a tree, and declares all that the step does. A subclass decides how it runs."""

    def __init__(self, step: Any) -> None:
        self.__wrapped__ = step

    def __getattr__(self, name: str) -> Any:
        # A copy that is being made has no step yet.
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def is_loop(block: Any) -> bool:
    return isinstance(block, diffusers.LoopSequentialPipelineBlocks)


def steps(block: Any) -> Iterator[Any]:
    """The blocks that do the work, in their order. A loop counts as one."""
    if is_loop(block) or not block.sub_blocks:
        yield block
    else:
        for inner in block.sub_blocks.values():
            yield from steps(inner)


def triggers(blocks: Any) -> set[str]:
    return {
        name
        for block in diffusers_compat.walk_blocks(blocks)
        for name in getattr(block, "block_trigger_inputs", ())
        if name
    }
