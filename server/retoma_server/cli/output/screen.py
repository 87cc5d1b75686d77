"""Prints lines and columns of styled text. Users' text is never read as markup or escapes."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from retoma_server.cli.output.terminal import one_line

# Text, or text and its style.
Cell = str | tuple[str, str]

_WIDEST_COLUMN = 48
_STYLES = {
    "completed": "green",
    "running": "cyan",
    "open": "cyan",
    "queued": "cyan",
    "waiting": "cyan",
    "retrying": "yellow",
    "blocked": "yellow",
    "timed_out": "red",
    "failed": "red",
    "terminated": "red",
}


def state(word: str) -> Cell:
    return word.replace("_", " "), _STYLES.get(word, "dim")


def clock(seconds: float) -> str:
    """Format a moment in local time."""
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")


class Screen:
    """Writes to standard output, with styles only if that is a terminal."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

    def line(self, *cells: Cell) -> None:
        self._write([_disarmed(cell) for cell in cells])

    def lines(self, text: str, indent: str = "", style: str = "") -> None:
        for line in text.expandtabs(4).rstrip().split("\n"):
            self.line(indent, (line, style))

    def heading(self, text: str) -> None:
        self.line()
        self.line((text, "bold"))

    def columns(
        self, rows: Iterable[Sequence[Cell]], indent: str = "", least: Sequence[int] = ()
    ) -> None:
        """Print aligned rows. No cell is cut or wrapped, since an id must survive being copied."""
        table = [[_disarmed(cell) for cell in row] for row in rows]
        widths = dict(enumerate(least))
        for row in table:
            for place, (text, _) in enumerate(row[:-1]):
                widths[place] = max(widths.get(place, 0), min(cell_len(text), _WIDEST_COLUMN))
        for row in table:
            while row and not row[-1][0]:
                row.pop()
            cells = [(indent, "")]
            for place, cell in enumerate(row[:-1]):
                if widths[place]:
                    cells += [cell, (" " * (max(0, widths[place] - cell_len(cell[0])) + 2), "")]
            self._write(cells + row[-1:])

    def _write(self, cells: list[tuple[str, str]]) -> None:
        if self._console.is_terminal:
            self._console.print(Text.assemble(*cells))
        else:
            print("".join(text for text, _ in cells), flush=True)


def _disarmed(cell: Cell) -> tuple[str, str]:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return one_line(text), style
