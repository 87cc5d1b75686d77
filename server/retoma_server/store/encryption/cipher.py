"""Defines what the store asks of encryption, and does it for a server that has no keys."""

from collections.abc import Sequence
from math import inf

from retoma._shared.errors import Unavailable
from retoma_server.store.encryption.keys import ID_LENGTH
from retoma_server.store.errors import Aborted, Cause
from retoma_server.store.rows import Rows

# An encrypted value begins with this and its key's id. In a text column it begins with the other.
MARK, TEXT_MARK = b"\0", "\x01"
# A dedupe key that has been hashed begins with this.
HASHED = "#"


class MissingKey(Aborted):
    """A row is encrypted under a key that this server lacks. Another server may have it."""

    def __init__(self, id: str) -> None:
        super().__init__(
            f"the data is encrypted under key {id}, which this server lacks: "
            "add that key to --encryption-keys",
            Cause.UNKNOWN,
        )


def key_id_of(value: bytes) -> str:
    return value[1 : 1 + ID_LENGTH].decode("ascii", "backslashreplace")


class Cipher:
    """Stores everything as it is, and refuses to read what is encrypted."""

    # The ids of its keys. The first is the one that writes.
    ids: Sequence[str] = ()
    # The secret of its hashes. It is kept in the database, and set once that is open.
    hash_secret: bytes
    # Set while its keys do not fit the database, when it must write nothing.
    refusal = ""
    # When its server's lease ends, by the monotonic clock. After that its key may be retired.
    writes_until = inf

    def encrypt(self, value: bytes, owner: bytes, place: str) -> bytes:
        if self.refusal:
            raise Unavailable(self.refusal)
        return value

    def decrypt(self, value: bytes, owner: bytes, place: str) -> bytes:
        if value[:1] == MARK:
            raise MissingKey(key_id_of(value))
        return value

    def decrypt_text(self, value: str, owner: bytes, place: str) -> str:
        if value[:1] == TEXT_MARK:
            raise MissingKey(key_id_of(value.encode()))
        return value

    def encrypt_rows(self, rows: Rows) -> Rows:
        if self.refusal:
            raise Unavailable(self.refusal)
        return rows

    def hash_key(self, dedupe_key: str) -> str:
        return dedupe_key

    def hash_terms(self, terms: Sequence[int]) -> list[int]:
        return list(terms)

    def hash_lane(self, lane: str) -> str:
        return lane
