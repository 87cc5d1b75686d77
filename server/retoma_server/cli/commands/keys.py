"""Implements `retoma keys`, which makes encryption keys and rewrites a database under one."""

from pathlib import Path
from time import monotonic

from cyclopts import App

from retoma._shared.errors import InvalidArgument
from retoma_server.cli.output.terminal import note, say
from retoma_server.store.encryption.keys import Key, read_keys
from retoma_server.store.postgres import key_registry
from retoma_server.store.postgres.database import Database, location

# The migration that adds the table of keys.
_KEYS_SINCE = 10
_TELL_PAUSE = 1.0

app = App(name="keys", help="Make encryption keys, and rewrite what is stored under a new one.")


@app.command
def new() -> None:
    """Make a key and print it. It is stored nowhere: without it, nothing can be read."""
    say((key := Key()).text)
    note(f"This is key {key.id}. Keep it safe, and apart from the database's backups.")


@app.command
async def rotate(
    *,
    database_url: str = "",
    encryption_keys: str | None = None,
    encryption_keys_file: Path | None = None,
) -> None:
    """Rewrite all that is stored under the first key, while servers run. It is safe to repeat.

    Parameters
    ----------
    database_url
        The servers' database.
    encryption_keys
        The servers' keys, with commas between. Its variable keeps them out of the process list.
    encryption_keys_file
        A file that holds those keys.
    """
    if not database_url:
        raise InvalidArgument(
            "no database is named: pass --database-url or set RETOMA_DATABASE_URL"
        )
    if not (keys := read_keys(encryption_keys, encryption_keys_file)):
        raise InvalidArgument(
            "no key is given: pass --encryption-keys-file or set RETOMA_ENCRYPTION_KEYS"
        )
    database = Database(database_url, cipher=key_registry.cipher_for(keys))
    # Only now, since it needs the extra, whose absence `cipher_for` explains.
    from retoma_server.store.postgres.rotation import Rotation, Tally

    told_at = 0.0

    def tell(tally: Tally) -> None:
        nonlocal told_at
        if tally.checked and monotonic() - told_at >= _TELL_PAUSE:
            told_at = monotonic()
            of = f" of about {tally.estimate:,}" * (tally.estimate > tally.checked)
            note(
                f"Pass {tally.passes}, at {tally.table}: {tally.checked:,}{of} checked, "
                f"{tally.rewritten:,} rewritten."
            )

    try:
        if await database.open(migrate=False) < _KEYS_SINCE:
            raise InvalidArgument(
                f"the database at {location(database_url)} has no table of keys: "
                "check the URL, or run `retoma migrate` first"
            )
        rotation = Rotation(database, tell)
        await rotation.run()
    finally:
        await database.close()
    say(f"Rewrote {rotation.tally.rewritten:,} values. Everything is now under key {keys[0].id}.")
    if others := database.cipher.ids[1:]:
        say(f"Servers no longer need {', '.join(others)}. Backups from before now still do.")
