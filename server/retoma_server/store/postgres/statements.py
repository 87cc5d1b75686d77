"""Loads the named statements in `sql/`. Each begins with a line `-- name: its_name`."""

import re
from importlib.resources import files


def _read_all() -> dict[str, str]:
    statements: dict[str, str] = {}
    for path in (files(__package__) / "sql").iterdir():
        _, *parts = re.split(r"^-- name: (\w+)\n", path.read_text("utf-8"), flags=re.MULTILINE)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            if name in statements:
                raise RuntimeError(f"two SQL statements are named {name}")
            statements[name] = text.strip()
    return statements


STATEMENTS = _read_all()
