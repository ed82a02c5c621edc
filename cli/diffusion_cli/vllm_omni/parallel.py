"""Converts the flags that spread a model over several GPUs.

Ulysses and ring attention both become context parallelism. A worker has no equal for the other ways to split
a request. vLLM-Omni also shards weights over their GPUs, for HSDP and AllGather. Those GPUs then become rank
groups, so that each keeps its share of the weights.
"""

import math

from diffusion_api.spec import Spec
from diffusion_api.validation import validate_spec
from diffusion_cli.vllm_omni import flags
from diffusion_cli.vllm_omni.command_line import BadCommandLine, CommandLine
from diffusion_cli.vllm_omni.conversion import Conversion


def convert_parallel(line: CommandLine, result: Conversion) -> None:
    """This step comes after those for offload and caches, on which it depends."""
    data, tensor = line.count("--data-parallel-size"), line.count("--tensor-parallel-size")
    splits = {flag: count for flag in flags.SPLITS if (count := line.count(flag) or 1) > 1}
    context = _convert_tokens(line, result, splits)
    split, gpus = math.prod(splits.values()), line.count("--num-gpus")
    if gpus:
        data = _data_parallel_size(gpus, data, split * context * (tensor or 1))
    result.set("parallel.dataParallelSize", data)
    result.set("parallel.tensorParallelSize", tensor)
    sharded = False
    if line.switch("--use-hsdp"):
        sharded = _convert_hsdp(line, result, (data or 1) * split * context, context)
    elif split > 1 and (data or 1) == 1 and _can_gather(result, split):
        result.set("parallel.dataParallelSize", split)
        sharded = True
    if splits:
        ranks = (data or 1) * (tensor or 1) * context
        advice = (
            "Those GPUs still share the weights, but as rank groups that each take a request."
            if sharded
            else f"A worker uses {ranks} of the {ranks * split} GPUs. Raise parallel.contextParallelSize to "
            "split a request, or dataParallelSize to run several at once."
        )
        if any(flag in splits for flag in flags.TOKEN_SPLITS):
            advice += " Context parallelism needs a cache.backend other than cache_dit."
        result.no_equal(" with ".join(f"{flag} {count}" for flag, count in splits.items()), advice)


def _convert_tokens(line: CommandLine, result: Conversion, splits: dict[str, int]) -> int:
    """Take the flags that split tokens out of `splits`, if the spec allows that. Returns their GPUs."""
    tokens = {flag: splits[flag] for flag in flags.TOKEN_SPLITS if flag in splits}
    size, total = math.prod(tokens.values()), line.count("--sequence-parallel-size")
    if tokens and total not in (None, size):
        raise BadCommandLine(f"--sequence-parallel-size is {total}, but --usp times --ring is {size}.")
    if not tokens and total and total > 1:
        size = splits["--usp"] = total
    if size == 1 or result.spec.get("cache", {}).get("backend") == "cache_dit":
        return 1
    for flag in flags.TOKEN_SPLITS:
        splits.pop(flag, None)
    result.set("parallel.contextParallelSize", size)
    if "--ring" in tokens:
        result.tell("--ring", "becomes part of parallel.contextParallelSize, which uses Ulysses attention.")
    return size


def _data_parallel_size(gpus: int, given: int | None, per_request: int) -> int | None:
    """vLLM-Omni uses the GPUs that are left over for data parallelism."""
    data, rest = divmod(gpus, per_request)
    if rest or given not in (None, data):
        needed = per_request * (given or 1)
        raise BadCommandLine(f"--num-gpus is {gpus}, but the parallel sizes multiply to {needed}.")
    return data if data > 1 else given


def _convert_hsdp(line: CommandLine, result: Conversion, gpus: int, context: int) -> bool:
    """Returns whether the weights are sharded. A pod has `context` GPUs for each rank group."""
    copies, shards = line.count("--hsdp-replicate-size") or 1, line.integer("--hsdp-shard-size")
    if shards is None or shards == -1:
        shards = max(1, gpus // copies)
    if gpus > 1 and shards * copies != gpus:
        raise BadCommandLine(
            f"--hsdp-shard-size times --hsdp-replicate-size is {shards * copies}, but the other flags use "
            f"{gpus} GPUs."
        )
    result.set("parallel.useHsdp", True)
    if shards % context:
        # A request stays within a pod, so a pod takes several of vLLM-Omni's copies and shards over them all.
        result.changed("--hsdp-shard-size", f"becomes {math.lcm(shards, context)}, to fit whole rank groups.")
        shards = math.lcm(shards, context)
        copies = gpus // shards
    groups = shards // context
    result.set("parallel.dataParallelSize", groups)
    if groups == 1 and context > 1:
        result.spec["parallel"].pop("dataParallelSize")
    elif shards == 1:
        result.changed("--use-hsdp", "shards nothing on one GPU. Give their number as --hsdp-shard-size.")
    else:
        result.tell("--use-hsdp", f"shards over {groups} rank groups, which each take a request.")
    if copies > 1:
        result.set("replicas", copies)
        result.tell("--hsdp-replicate-size", "becomes replicas: each pod holds one sharded copy.")
    return shards > 1


def _can_gather(result: Conversion, ranks: int) -> bool:
    """Whether the spec asks for AllGather, and has nothing that rules it out among rank groups."""
    parallel = result.spec.get("parallel", {}) | {"dataParallelSize": ranks}
    policy = validate_spec(result.spec | {"parallel": parallel}, Spec).policy
    return bool(policy and policy.allgather)
