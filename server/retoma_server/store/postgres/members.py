"""Keeps members' leases and workers' definitions in Postgres."""

from collections.abc import Collection, Mapping
from time import monotonic

from retoma._shared.errors import Unavailable
from retoma_server.store.base import Member
from retoma_server.store.postgres.database import Database
from retoma_server.store.postgres.key_registry import misfit


class PostgresMembers:
    """Implements `MemberStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self._cipher = database.cipher

    async def join(self, member: str, lease: float, namespace: str, info: bytes) -> bool:
        body = self._cipher.encrypt(info, member.encode(), "members")
        return bool(await self._fetch("join", member, lease, namespace, body))

    async def renew(self, member: str, namespace: str, lease: float) -> bool:
        return bool(await self._fetch("renew", member, namespace, lease))

    async def leave(self, member: str, *, graceful: bool) -> None:
        await self._fetch("leave", member, graceful)

    async def heartbeat(
        self, server: str, lease: float, *, reap: bool
    ) -> tuple[float, bool, list[Member]]:
        cipher, began = self._cipher, monotonic()
        rows = await self._fetch("heartbeat", server, lease, reap, cipher.ids, urgent=True)
        if not rows[0]["fits"]:
            cipher.refusal = misfit(cipher, rows[0]["needed"]) or (
                f"key {cipher.ids[0]} has been rotated out: put the newest key first"
            )
            raise Unavailable(cipher.refusal)
        cipher.refusal, cipher.writes_until = "", began + lease
        members = {row[1]: Member(*row[1:-2]) for row in rows if row[1] is not None}
        own = members.pop(server, None)
        return rows[-1][0], own is None or own.ended, list(members.values())

    async def forget(self, members: Collection[str]) -> None:
        await self._fetch("forget_members", list(members))

    async def infos(self, members: Collection[str]) -> dict[str, bytes]:
        rows = await self._fetch("member_infos", list(members))
        return {id: self._cipher.decrypt(body, id.encode(), "members") for id, body in rows}

    async def define(
        self,
        namespace: str,
        definitions: Mapping[tuple[str, str], bytes],
        triggers: Mapping[tuple[str, str], int] = {},
    ) -> None:
        kinds, names = [kind for kind, _ in definitions], [name for _, name in definitions]
        bodies = [
            self._cipher.encrypt(body, name.encode(), f"definitions {namespace} {kind}")
            for (kind, name), body in definitions.items()
        ]
        digests = [triggers.get(key) or None for key in definitions]
        await self._fetch("define", namespace, kinds, names, bodies, digests)

    async def definitions(self) -> list[tuple[str, str, str, bytes]]:
        decrypt = self._cipher.decrypt
        return [
            (namespace, kind, name, decrypt(body, name.encode(), f"definitions {namespace} {kind}"))
            for namespace, kind, name, body in await self._fetch("definitions")
        ]
