"""Waves, paired with the baseline's of the same round, as a Markdown table."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from statistics import median

from benchmarks.waves import Wave

HEADER = """\
| Measured | Requests | Case | Tokens/s | Time to first token | Time per token |
|---|---|---|---|---|---|"""


def rows(level: str, count: int, by_case: Mapping[str, Sequence[Wave]]) -> str:
    """The first case is the baseline. Others show the median ratio, then the least and most."""
    lines, baseline = [], next(iter(by_case.values()))
    stock = list(zip(*map(astuple, baseline), strict=True))
    for case, waves in by_case.items():
        if waves is baseline:
            rate, first, each = map(median, stock)
            cells = [f"{rate:,.1f}", f"{first:,.1f} ms", f"{each:,.2f} ms"]
        else:
            cells = [*map(_ratio, zip(*map(astuple, waves), strict=True), stock)]
        lines.append("| " + " | ".join([level, str(count), case, *cells]) + " |")
    return "\n".join(lines)


def _ratio(values: Sequence[float], baseline: Sequence[float]) -> str:
    ratios = [value / base for value, base in zip(values, baseline, strict=True)]
    return f"{median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
