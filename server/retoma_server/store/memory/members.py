"""Keeps members' leases and workers' definitions in memory."""

from collections.abc import Collection, Mapping

from retoma_server.store.base import Member
from retoma_server.store.memory.clock import SkippableClock


class MemoryMembers:
    """Implements `MemberStore` in memory."""

    def __init__(self, clock: SkippableClock) -> None:
        self._now = clock.now
        self._members: dict[str, Member] = {}
        self._infos: dict[str, bytes] = {}
        self._definitions: dict[tuple[str, str, str], bytes] = {}
        self._triggers: dict[str, dict[tuple[str, str], int]] = {}

    def extend(self, seconds: float) -> None:
        for member in list(self._members.values()):
            if not member.ended:
                self._members[member.id] = member._replace(expires_at=member.expires_at + seconds)

    async def join(self, member: str, lease: float, namespace: str, info: bytes) -> bool:
        if member not in self._members:
            self._members[member] = Member(member, namespace, self._now(), 0.0, False, False)
            self._infos[member] = info
        return await self.renew(member, namespace, lease)

    async def renew(self, member: str, namespace: str, lease: float) -> bool:
        row = self._members.get(member)
        if row is None or row.ended or row.namespace != namespace:
            return False
        self._members[member] = row._replace(expires_at=self._now() + lease)
        return True

    async def leave(self, member: str, *, graceful: bool) -> None:
        if (row := self._members.get(member)) is not None and not row.ended:
            self._members[member] = row._replace(ended=True, graceful=graceful)

    async def heartbeat(
        self, server: str, lease: float, *, reap: bool
    ) -> tuple[float, bool, list[Member]]:
        now, own = self._now(), self._members.pop(server, None)
        for row in list(self._members.values()) if reap else ():
            if row.expires_at < now:
                self._members[row.id] = row._replace(ended=True)
        others = list(self._members.values())
        joined_at = now if own is None else own.joined_at
        self._members[server] = Member(server, None, joined_at, now + lease, False, False)
        return now, own is None or own.ended, others

    async def forget(self, members: Collection[str]) -> None:
        for member in members:
            if (row := self._members.get(member)) is not None and row.ended:
                del self._members[member]
                self._infos.pop(member, None)

    async def infos(self, members: Collection[str]) -> dict[str, bytes]:
        return {member: body for member, body in self._infos.items() if member in members}

    async def define(
        self,
        namespace: str,
        definitions: Mapping[tuple[str, str], bytes],
        triggers: Mapping[tuple[str, str], int] = {},
    ) -> None:
        for (kind, name), body in definitions.items():
            self._definitions[namespace, kind, name] = body
            self._triggers.setdefault(namespace, {})[kind, name] = triggers.get((kind, name), 0)

    def triggers_of(self, namespace: str) -> int:
        """Return the sum of the digests of a namespace's triggers."""
        return sum(self._triggers.get(namespace, {}).values())

    async def definitions(self) -> list[tuple[str, str, str, bytes]]:
        return [(*key, body) for key, body in self._definitions.items()]
