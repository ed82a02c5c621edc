"""Formats the reports of `diffusionctl plan` for a terminal."""

import json
from typing import Any

import yaml

from diffusion_api.fields import as_size
from diffusion_cli.text import finding_lines, table

_AUTO_NOTE = "With mode: auto, each worker chooses for its own GPU. This is the most that it would offload.\n"
_COLUMNS = ("COMPONENT", "DTYPE", "PLACEMENT", "BLOCKS", "RESIDENT", "WEIGHTS", "DEVICE", "PINNED", "BACKING")
_MEMBER_COLUMNS = ("MEMBER", "PIPELINE", "PLACEMENT", "HOST", "PINNED", "SWITCH")
_POOL_UNKNOWN = (
    "Headers cannot show that two files are equal, so only components with the same uri count once.\n"
    "A worker also shares identical copies, and so may hold more. --name MEMBER gives one member's details."
)
_UNKNOWN = (
    "Not known from headers: activations, the driver's context, and compute time.\n"
    "With accelerator.memoryBudget a worker measures its memory, and may keep more blocks resident."
)


def report_lines(report: dict[str, Any]) -> list[str]:
    rows = [
        (
            *(component[key] for key in ("name", "dtype", "placement")),
            *(str(component[key]) if component["blocks"] else "-" for key in ("blocks", "residentBlocks")),
            *(as_size(component[key]) for key in ("weightBytes", "deviceBytes", "pinnedBytes")),
            component["backing"],
        )
        for component in report["components"]
    ]
    recommendation = report["recommendation"]
    per_rank = f" on each of {report['ranks']} ranks" if report["ranks"] > 1 else ""
    dits = (part for part in report["components"] if part["role"] == "dit")
    streams = report["stepBytes"] and any(part["placement"] not in ("device", "turns") for part in dits)
    return [
        f"{report['name']}: {report['pipeline']}, offload backend {report['backend']}\n",
        *([_AUTO_NOTE] if report["auto"] else []),
        *table(_COLUMNS, rows),
        f"\nDevice:  {as_size(report['deviceBytes'])} of weights{per_rank} (ring: "
        f"{as_size(report['ringBytes'])})",
        f"Host:    {as_size(report['hostBytes'])} that cannot be reclaimed{_evictable_text(report)}",
        f"A step:  {_step_text(report, report['linkRate'])}",
        *([_split_line(report["contextRanks"])] if report["contextRanks"] > 1 else []),
        *(_pass_lines(report) if report["passes"] > 1 and streams else []),
        *(_step_time_lines(report["stepTimes"], report["passes"]) if report["stepTimes"] else []),
        *([_compressed_line(report)] if report["compressed"] else []),
        *_default_lines(report),
        *([f"\nSampling: {report['sampling']}"] if report["sampling"] else []),
        "\nFallbacks:" if report["fallbackReasons"] else "\nFallbacks: none foreseen",
        *(line for finding in report["fallbackReasons"] for line in finding_lines(finding)),
        *(["\nA worker would not start:", *finding_lines(report["error"])] if report["error"] else []),
        f"\n{_yaml(resources=report['resources'])}",
        *(_recommendation_lines(recommendation, report["linkRate"]) if recommendation else []),
        f"\n{_UNKNOWN}",
    ]


def pool_lines(report: dict[str, Any]) -> list[str]:
    members = report["members"]
    serving = [each for each in members if not each["error"]]
    lines = [f"{report['name']}: a pool, in which {len(serving)} of {len(members)} members would serve"]
    if members:
        lines += ["", *table(_MEMBER_COLUMNS, list(map(_member_row, members)))]
    for member in members:
        if member["error"]:
            lines += [f"\n{member['name']} would not serve:", *finding_lines(member["error"])]
        elif fallbacks := member["fallbackReasons"]:
            lines += [f"\n{member['name']} falls back:", *(x for f in fallbacks for x in finding_lines(f))]
    return lines + (_pool_totals(report, serving) if serving else [])


def _pool_totals(report: dict[str, Any], serving: list[dict[str, Any]]) -> list[str]:
    pinned, together = sum(each["pinned"] for each in serving), "They all stay pinned."
    if not (limit := report["memoryLimitBytes"]):
        together = "With no memory limit, the node's memory decides how many stay pinned."
    elif pinned < len(serving):
        together = f"Under the limit of {as_size(limit)}, {pinned} of them stay pinned together."
    return [
        f"\nHost:    {as_size(report['hostBytes'])} for all members, on each worker. {together}",
        f"Switch:  the time to copy all of a member's weights at {report['linkRate'] / 1e9:.3g} GB/s",
        f"\nTo pin all members on each worker:\n{_yaml(resources=report['resources'])}",
        f"\n{_POOL_UNKNOWN}",
    ]


def _member_row(member: dict[str, Any]) -> tuple[str, ...]:
    if member["error"]:
        return (member["name"], member["pipeline"] or "-", member["error"]["reason"], "-", "-", "-")
    if not (best := member["recommendation"]):
        placement = "auto"
    elif not best["fits"]:
        placement = "does not fit"
    elif best["stepBytes"]:
        placement = f"streams {as_size(best['stepBytes'])} a call"
    else:
        placement = "DiT on the GPU" if best["offload"] else "all on the GPU"
    sizes = (as_size(member["hostBytes"]), "yes" if member["pinned"] else "no")
    return (member["name"], member["pipeline"], placement, *sizes, f"{member['switchSeconds']:.2g} s")


def _compressed_line(report: dict[str, Any]) -> str:
    sizes = report["compressed"]
    step = f", and stream about {as_size(sizes['stepBytes'])} per DiT call" if sizes["stepBytes"] else ""
    return (
        f"\nThose sizes are of plain blocks. Compressed, they take about {as_size(sizes['hostBytes'])} on "
        f"the host{step}, for {as_size(sizes['landingBytes'])} more on the device."
    )


def _evictable_text(report: dict[str, Any]) -> str:
    size = report["evictableHostBytes"]
    return f", of which {as_size(size)} lets large requests evict resident blocks" if size else ""


def _default_lines(report: dict[str, Any]) -> list[str]:
    known, sources = report["knownModel"], report["defaultSources"]
    rows = [(name, json.dumps(value), sources[name]) for name, value in sorted(report["defaults"].items())]
    model = (
        f"{known['name']}, recognised by its {known['by']}" if known else "not in the table of known models"
    )
    return [f"\nModel:   {model}", *(["", *table(("DEFAULT", "VALUE", "FROM"), rows)] if rows else [])]


def _step_text(figures: dict[str, Any], rate: int) -> str:
    if not figures["stepBytes"]:
        return "streams nothing"
    floor = f"at least {figures['stepFloorSeconds']:.3g} s at {rate / 1e9:.3g} GB/s"
    return f"streams {as_size(figures['stepBytes'])} per DiT call: {floor}"


def _split_line(ranks: int) -> str:
    return (
        f"Tokens:  split over {ranks} ranks, so each has about 1/{ranks} of the DiT's compute and "
        "activations. Each runs the text encoders and the VAE whole."
    )


def _pass_lines(report: dict[str, Any]) -> list[str]:
    if why := report["separatePasses"]:
        floor = report["trips"] * report["stepFloorSeconds"]
        return [f"Passes:  {report['passes']} a step, and each streams that again: {floor:.3g} s. {why}"]
    return [f"Passes:  {report['passes']} a step, which stream that only once"]


def _step_time_lines(times: dict[str, Any], passes: int) -> list[str]:
    what = f"A step of {passes} passes" if passes > 1 else "A call of the DiT"
    rows = [
        (
            as_size(row["deviceBytes"]),
            str(row["residentBlocks"]),
            str(row["slots"]),
            f"{row['stepSeconds']:.3g} s",
        )
        for row in times["withBudget"]
    ]
    planned = f"\n{what} is expected to take {times['planned']['stepSeconds']:.3g} s."
    if not rows:
        return [planned]
    return [
        f"{planned} If accelerator.memoryBudget chooses the resident blocks:\n",
        *table(("DEVICE WEIGHTS", "RESIDENT", "SLOTS", "STEP"), rows),
    ]


def _recommendation_lines(best: dict[str, Any], rate: int) -> list[str]:
    allowed = (
        f"{as_size(best['weightsAllowanceBytes'])} for weights, and the rest for activations and the context"
    )
    verdict = "This takes" if best["fits"] else "Nothing fits. The smallest takes"
    return [
        f"\nFor a GPU of {as_size(best['gpuBytes'])}, allowing {allowed}:",
        _yaml(offload=best["offload"]) if best["offload"] else "No offload.",
        f"{verdict} {as_size(best['deviceBytes'])}. A step {_step_text(best, rate)}.",
    ]


def _yaml(**fields: object) -> str:
    return yaml.safe_dump(fields, default_flow_style=None, sort_keys=False).rstrip()
