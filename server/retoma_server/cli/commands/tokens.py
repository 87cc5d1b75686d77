"""Implements `retoma token`. It works on the database, so it can make the first token."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from json import dumps
from typing import Literal

from cyclopts import App

from retoma._shared.errors import InvalidArgument
from retoma_server.api import tokens
from retoma_server.api.caller import DEFAULT_NAMESPACE
from retoma_server.cli.output.terminal import note, say
from retoma_server.store.postgres import PostgresStore
from retoma_server.store.postgres.database import Database, location
from retoma_server.store.tokens import TokenStore

Role = Literal["admin", "worker", "client", "approver", "viewer"]

# The migration that adds the table of tokens.
_TOKENS_SINCE = 3

app = App(name="token", help="Create, list and revoke API tokens.")


@app.command
async def create(
    name: str,
    /,
    *,
    role: Role,
    namespace: str = DEFAULT_NAMESPACE,
    database_url: str = "",
    json: bool = False,
) -> None:
    """Make a token and print it. Only its hash is stored.

    Parameters
    ----------
    name
        Who holds it. Histories record this name, and a hook's `allow` lists it.
    role
        What it may do.
    namespace
        The one namespace in which it works.
    database_url
        The servers' database.
    json
        Print JSON.
    """
    async with _store(database_url) as store:
        secret = await tokens.create(store, name, role, namespace)
    if json:
        print(dumps({"name": name, "namespace": namespace, "role": role, "token": secret}))
    else:
        say(secret)
        note(f"This is the {role} token {name!r} of namespace {namespace}. It is shown only once.")


@app.command(name="list")
async def list_tokens(*, namespace: str = "", database_url: str = "", json: bool = False) -> None:
    """List tokens, without their secrets.

    Parameters
    ----------
    namespace
        Only this namespace's.
    database_url
        The servers' database.
    json
        Print JSON.
    """
    async with _store(database_url) as store:
        found = [
            {
                "namespace": token.namespace,
                "name": token.name,
                "role": token.role,
                "created_at": _moment(token.created_at),
                "revoked_at": token.revoked_at and _moment(token.revoked_at),
            }
            for token in await store.all()
            if namespace in ("", token.namespace)
        ]
    if json:
        print(dumps(found))
    elif not found:
        note("There are no tokens: `retoma token create` makes one.")
    else:
        rows = [["NAMESPACE", "NAME", "ROLE", "CREATED", "REVOKED"]]
        rows += [[str(value or "") for value in token.values()] for token in found]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            say("  ".join(map(str.ljust, row, widths)).rstrip())


@app.command
async def revoke(
    name: str, /, *, namespace: str = DEFAULT_NAMESPACE, database_url: str = ""
) -> None:
    """Revoke a token. Every server refuses it within two seconds.

    Parameters
    ----------
    name
        The token's name, as `retoma token list` shows it.
    namespace
        The token's namespace.
    database_url
        The servers' database.
    """
    async with _store(database_url) as store:
        revoked = await tokens.revoke(store, name, namespace)
    if revoked:
        say(f"Revoked token {name!r} of namespace {namespace}.")
    else:
        say(f"Token {name!r} of namespace {namespace} is revoked already.")


@asynccontextmanager
async def _store(database_url: str) -> AsyncIterator[TokenStore]:
    """Open the tokens without migrating, since older servers may be using the database."""
    if not database_url:
        raise InvalidArgument(
            "no database is named: pass --database-url or set RETOMA_DATABASE_URL"
        )
    database = Database(database_url)
    try:
        if await database.open(migrate=False) < _TOKENS_SINCE:
            raise InvalidArgument(
                f"the database at {location(database_url)} has no table of tokens: "
                "check the URL, or run `retoma migrate` first"
            )
        yield PostgresStore(database).tokens
    finally:
        await database.close()


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
