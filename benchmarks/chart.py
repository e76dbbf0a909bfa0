"""Draw the README's chart, docs/speed.svg, from the tables in docs/performance.md.

It times nothing. Run it whenever those tables change.
"""

from collections.abc import Iterator
from html import escape
from math import log
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[1] / "docs"

# Mid-tones on no background, which read on a light page and on a dark one.
INK, GAIN, LOSS = "#737d89", "#2f86d6", "#db6420"
PANEL_WIDTH, ROW_HEIGHT, TOP = 400, 19, 62
LEFT, RIGHT = 170, 350  # of the ratios within a panel, with room for their labels


class Row(NamedTuple):
    name: str
    ratio: float
    worst: float | None = None


def table(page: str, heading: str) -> dict[str, dict[str, str]]:
    """The first table under a heading, by row and then by column."""
    section = page.split(f"\n## {heading}\n")[1]
    text = next(block for block in section.split("\n\n") if block.strip().startswith("|"))
    lines = text.strip().splitlines()
    head, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(head[1:], row[1:], strict=True)) for row in rows}


def number(cell: str) -> float:
    return float(cell.partition("x")[0])


def networks(page: str) -> list[Row]:
    rows = table(page, "Whole networks")
    return [Row(name, number(cells["Ratio"])) for name, cells in rows.items()]


def workloads(page: str) -> list[Row]:
    return [
        Row(name, number(cells["Forward"]), number(cells["Its worst layer"]))
        for name, cells in table(page, "Layers").items()
    ]


def label(x: float, y: float, words: str, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}"{more}>{escape(words)}</text>'


def panel(title: str, key: str, rows: list[Row], low: float, high: float) -> Iterator[str]:
    """Bars start at a tie, on a logarithmic axis, so that a loss is as long as the same gain."""

    def place(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * log(ratio / low) / log(high / low)

    def colour(ratio: float) -> str:
        return f' fill="{GAIN if ratio >= 1 else LOSS}"'

    tie = place(1)
    yield label(4, 10, title, more=' font-size="14" font-weight="bold"')
    yield label(4, 28, key)
    yield label(tie, TOP - 17, "1x", "middle")
    yield f'<path d="M{tie:.0f} {TOP - 9}v{len(rows) * ROW_HEIGHT}" stroke="{INK}"/>'
    for index, (name, ratio, worst) in enumerate(rows):
        y, (start, end) = TOP + index * ROW_HEIGHT, sorted([tie, place(ratio)])
        yield label(4, y, name)
        yield f'<path d="M{start:.0f} {y - 6}H{end:.0f}v12H{start:.0f}z"{colour(ratio)}/>'
        yield label(end + 5, y, f"{ratio:.2f}x", more=colour(ratio) + ' font-weight="bold"')
        if worst:
            fill = LOSS if worst < 1 else INK
            yield f'<circle cx="{place(worst):.0f}" cy="{y}" r="3.5" fill="{fill}"/>'
            yield label(min(place(worst), tie) - 7, y, f"{worst:.2f}x", "end")


def draw(page: str) -> str:
    key = "Bar: a workload's sum. Dot: its worst layer"
    panels = {
        ("Whole networks", "Speed over the fastest peer"): networks(page),
        ("Convolutions alone, in 0.1.0", key): workloads(page),
    }
    return side_by_side(panels)


def side_by_side(panels: dict[tuple[str, str], list[Row]]) -> str:
    ratios = [ratio for rows in panels.values() for row in rows for ratio in row[1:] if ratio]
    width, height = PANEL_WIDTH * len(panels), TOP + ROW_HEIGHT * max(map(len, panels.values()))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="{INK}">',
    ]
    for index, (headings, rows) in enumerate(panels.items()):
        lines.append(f'<g transform="translate({index * PANEL_WIDTH})">')
        lines += [*panel(*headings, rows, min(1, *ratios), max(ratios)), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw((DOCS / "performance.md").read_text("utf-8")), "utf-8")
