"""Keeps the list of keys that a database needs, and refuses a process that lacks one."""

import asyncio
from collections.abc import Collection, Sequence
from secrets import token_bytes

from retoma._shared.errors import InvalidArgument
from retoma_server.store.encryption.cipher import Cipher
from retoma_server.store.encryption.keys import Key
from retoma_server.store.postgres.database import Database
from retoma_server.store.postgres.statements import STATEMENTS

_PAUSE = 0.1
_PLACE = "encryption_keys"


def cipher_for(keys: Sequence[Key]) -> Cipher:
    if not keys:
        return Cipher()
    try:
        from retoma_server.store.encryption.aes import AesCipher
    except ModuleNotFoundError as error:
        raise InvalidArgument(
            f"encryption needs the package {error.name}: install retoma[encryption]"
        ) from None
    return AesCipher(keys)


def misfit(cipher: Cipher, needed: Collection[str]) -> str:
    """Say which of the database's keys a cipher lacks. The text is empty if it has them all."""
    if not (missing := sorted(set(needed).difference(cipher.ids))):
        return ""
    given = f"the keys given are {', '.join(cipher.ids)}" if cipher.ids else "no key was given"
    return (
        f"the database is encrypted under key {' and '.join(missing)}, and {given}: add "
        f"{' and '.join(f'rk_{id}_…' for id in missing)} to --encryption-keys or to its file"
    )


async def register(database: Database) -> None:
    """Check the database's cipher against its keys, and note the one that it will write under."""
    cipher = database.cipher
    if cipher.ids and not await database.fetch("encryption_keys"):
        # A server without keys would miss all that is hashed, and take repeats for new calls.
        await require_no_writers(database, "stop every server before you turn encryption on")
    async with database.transaction() as connection:
        await connection.execute(STATEMENTS["lock_encryption_keys"])
        stored = {id: body for id, body in await connection.fetch(STATEMENTS["encryption_keys"])}
        if not (problem := misfit(cipher, stored)) and cipher.ids:
            secrets = [cipher.decrypt(body, b"", _PLACE) for body in stored.values()]
            cipher.hash_secret = secrets[0] if secrets else token_bytes(32)
            body = cipher.encrypt(cipher.hash_secret, b"", _PLACE)
            await connection.execute(STATEMENTS["add_encryption_key"], cipher.ids[0], body)
    if problem:
        raise InvalidArgument(problem)


async def require_no_writers(database: Database, remedy: str) -> None:
    """Refuse if a server writes under another key, or none. One that has died is waited out."""
    first_seen: dict[str, float] = {}
    while rows := await database.fetch("servers_with_other_keys", database.cipher.ids[0]):
        for server, key, expires_at in rows:
            if first_seen.setdefault(server, expires_at) < expires_at:
                how = f"under key {key}" if key else "without encryption"
                raise InvalidArgument(f"server {server} is running, and writes {how}: {remedy}")
        await asyncio.sleep(_PAUSE)
