"""Medians of the passes, and their ratios to Retoma's, as data and as a table."""

import statistics

BASELINE = "retoma"


def summarise(passes):
    """`passes` maps each system to its list of outcomes."""
    medians = {}
    for system, outcomes in passes.items():
        samples = {}
        for outcome in outcomes:
            for label, value in outcome["figures"].items():
                samples.setdefault(label, []).append(value)
        # A figure that some pass failed to give is left out, rather than taken from the lucky ones.
        medians[system] = {
            label: statistics.median(values)
            for label, values in samples.items()
            if len(values) == len(outcomes)
        }
    baseline = medians.get(BASELINE, {})
    ratios = {
        system: {
            label: figures[label] / baseline[label] for label in figures if baseline.get(label)
        }
        for system, figures in medians.items()
        if system != BASELINE
    }
    return {"medians": medians, "ratios": ratios}


def table(summary):
    medians, ratios = summary["medians"], summary["ratios"]
    rows = [["", *medians]]
    for label in sorted({label for figures in medians.values() for label in figures}):
        cells = (_cell(medians[s].get(label), ratios.get(s, {}).get(label)) for s in medians)
        rows.append([label, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def rounded(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(value, ratio):
    if value is None:
        return "-"
    text = rounded(value)
    return text if ratio is None else f"{text} ({ratio:.2f}x)"
