"""A batch of changed runs, as the arrays that `retoma.commit` takes."""

from collections.abc import Sequence
from typing import Any

from retoma_server.core.run import Run
from retoma_server.store.rows import rows_of

# How many columns each table of `Rows` has.
_WIDTHS = (12, 8, 2, 3, 2, 9, 3, 3, 3, 2, 5, 2, 3)


def columns_of(runs: Sequence[Run], version: int) -> list[Sequence[Any] | None]:
    columns: list[Sequence[Any] | None] = []
    for rows, width in zip(rows_of(runs, version), _WIDTHS, strict=True):
        columns += zip(*rows, strict=True) if rows else (None,) * width
    return columns
