"""Draw workloads A to F from the results of `make bench`, as an SVG picture."""

import argparse
import json
from pathlib import Path

from .install import RESULTS
from .processes import ROOT
from .report import rounded

PICTURE = ROOT / "docs" / "images" / "performance.svg"
# Temporal is left out: its development server says nothing of a production one.
NAMES = {"retoma": "Retoma", "restate": "Restate", "dbos": "DBOS"}
PANELS = {
    "A runs/s": ("A. Throughput", "runs a second, more is better"),
    "B p50 ms": ("B. Three steps", "median ms, less is better"),
    "C ms/step": ("C. One step of 1,000", "ms, less is better"),
    "D p50 ms": ("D. Approval to result", "median ms, less is better"),
    "E p99 ms": ("E. 1,000 timers at once", "p99 ms late, less is better"),
    "F p50 ms": ("F. Cancel to the leaf", "median ms, less is better"),
}
# A picture cannot know the page's theme, so these must read on both white and near black.
INK, OURS, THEIRS = "#737c87", "#2f81f7", "#8c959f"
COLUMNS, PANEL_WIDTH, NAME_WIDTH, LONGEST_BAR, ROW = 3, 280, 76, 136, 23


def draw(medians):
    systems = [system for system in NAMES if system in medians]
    panel_height, parts = 66 + ROW * len(systems), []
    for index, (label, titles) in enumerate(PANELS.items()):
        row, column = divmod(index, COLUMNS)
        values = {system: medians[system].get(label) for system in systems}
        parts += _panel(8 + column * PANEL_WIDTH, row * panel_height, *titles, values)
    width, height = COLUMNS * PANEL_WIDTH, len(PANELS) // COLUMNS * panel_height + 16
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {width} {height}" fill="{INK}" font-size="13" '
        'font-family="system-ui, Helvetica, Arial, sans-serif">'
    )
    title = f"<title>Six workloads on {', '.join(NAMES[system] for system in systems)}</title>"
    return "\n".join([opening, title, *parts, "</svg>\n"])


def _panel(x, y, title, unit, values):
    yield _text(x, y + 20, title, ' font-size="15" font-weight="700"')
    yield _text(x, y + 38, unit)
    largest = max(filter(None, values.values()), default=1)
    for row, (system, value) in enumerate(values.items()):
        top, left, ours = y + 50 + row * ROW, x + NAME_WIDTH, system == "retoma"
        style = f' font-weight="700" fill="{OURS}"' if ours else ""
        yield _text(x, top + 13, NAMES[system], style)
        if value is None:
            yield _text(left, top + 13, "not measured")
            continue
        length = round(max(1, value / largest * LONGEST_BAR), 1)
        fill = OURS if ours else THEIRS
        yield f'<rect x="{left}" y="{top}" width="{length}" height="16" fill="{fill}"/>'
        yield _text(left + length + 6, top + 13, rounded(value), style)


def _text(x, y, words, style=""):
    return f'<text x="{x:g}" y="{y}"{style}>{words}</text>'


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.chart", description=__doc__)
    parser.add_argument("--json", type=Path, default=RESULTS, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=PICTURE, help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        results = json.loads(arguments.json.read_bytes())
        medians, quick = results["medians"], results["quick"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"no results in {arguments.json} ({error!r}). Run `make bench` first.")
    if not PANELS.keys() & medians.get("retoma", {}).keys():
        parser.error(f"{arguments.json} has none of A to F for Retoma. Run `make bench` first.")
    if quick and arguments.output.resolve() == PICTURE:
        parser.error("figures from --quick mean nothing. Run `make bench`, or give --output.")
    arguments.output.write_text(draw(medians))
    print(f"Drew {arguments.output}")


if __name__ == "__main__":
    main()
