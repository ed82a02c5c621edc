"""Formats tables and findings for a terminal, in kubectl's style."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        yield "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def finding_lines(finding: Mapping[str, Any]) -> Iterator[str]:
    pods = finding.get("pods") and f"{finding['pods']} pod{'s' * (finding['pods'] > 1)}"
    where = ", ".join(filter(None, (finding.get("component"), pods)))
    yield f"  {finding['reason']}{f' ({where})' if where else ''}: {finding['message']}"
    if finding["hint"]:
        yield f"    Hint: {finding['hint']}"
