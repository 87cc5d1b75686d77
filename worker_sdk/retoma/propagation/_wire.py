"""Writes a time budget as whole milliseconds, rounded down so that it never grows."""

BUDGET_KEY = "retoma-budget-ms"
SMALLEST_BUDGET = 0.001


def in_milliseconds(seconds: float) -> str:
    return str(max(0, int(seconds * 1000)))
