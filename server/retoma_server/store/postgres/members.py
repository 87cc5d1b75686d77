"""Keeps members' leases and workers' definitions in Postgres."""

from collections.abc import Collection, Mapping

from retoma_server.store.base import Member
from retoma_server.store.postgres.database import Database


class PostgresMembers:
    """Implements `MemberStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch

    async def join(self, member: str, lease: float, namespace: str, info: bytes) -> bool:
        return bool(await self._fetch("join", member, lease, namespace, info))

    async def renew(self, member: str, namespace: str, lease: float) -> bool:
        return bool(await self._fetch("renew", member, namespace, lease))

    async def leave(self, member: str, *, graceful: bool) -> None:
        await self._fetch("leave", member, graceful)

    async def heartbeat(
        self, server: str, lease: float, *, reap: bool
    ) -> tuple[float, bool, list[Member]]:
        rows = await self._fetch("heartbeat", server, lease, reap, urgent=True)
        members = {row[1]: Member(*tuple(row)[1:]) for row in rows if row[1] is not None}
        own = members.pop(server, None)
        return rows[-1][0], own is None or own.ended, list(members.values())

    async def forget(self, members: Collection[str]) -> None:
        await self._fetch("forget_members", list(members))

    async def infos(self, members: Collection[str]) -> dict[str, bytes]:
        return {row[0]: row[1] for row in await self._fetch("member_infos", list(members))}

    async def define(self, namespace: str, definitions: Mapping[tuple[str, str], bytes]) -> None:
        kinds, names = [kind for kind, _ in definitions], [name for _, name in definitions]
        await self._fetch("define", namespace, kinds, names, list(definitions.values()))

    async def definitions(self) -> list[tuple[str, str, str, bytes]]:
        return [(row[0], row[1], row[2], row[3]) for row in await self._fetch("definitions")]
