"""Makes and reads encryption keys. No error here ever quotes one."""

import hmac
import re
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_bytes

from retoma._shared.errors import InvalidArgument

ID_LENGTH = 8

_TEXT = re.compile(rf"rk_([0-9a-f]{{{ID_LENGTH}}})_([0-9a-f]{{64}})")
_LARGEST_FILE = 64 * 1024


@dataclass(frozen=True, slots=True)
class Key:
    """Holds 256 secret bits."""

    secret: bytes = field(default_factory=lambda: token_bytes(32), repr=False)

    @property
    def id(self) -> str:
        """Return the name by which rows and messages know it, which gives nothing away."""
        return hmac.digest(self.secret, b"id", "sha256").hex()[:ID_LENGTH]

    @property
    def text(self) -> str:
        """Return it as people keep it. The id in it finds it in a vault, and shows up a typo."""
        return f"rk_{self.id}_{self.secret.hex()}"


def read_keys(text: str | None, path: Path | None) -> list[Key]:
    """Return the keys that were given by one of the two flags. The first is the one that writes."""
    if path is None:
        return [] if text is None else _parse(text, "--encryption-keys")
    if text is not None:
        raise InvalidArgument("give --encryption-keys or --encryption-keys-file, and not both")
    try:
        with path.open(encoding="utf-8-sig") as file:
            return _parse(file.read(_LARGEST_FILE), "--encryption-keys-file")
    except OSError as error:
        # Not its name, since a key may have been given in place of one.
        problem = f"cannot be read ({error.strerror}): check its path and its permissions"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text: save it as that"
    raise InvalidArgument(f"the file of --encryption-keys-file {problem}")


def _parse(text: str, source: str) -> list[Key]:
    keys = []
    for place, word in enumerate(re.sub(r"#.*", "", text).replace(",", " ").split(), 1):
        if (found := _TEXT.fullmatch(word)) is None:
            raise InvalidArgument(
                f"entry {place} of {source} is not a key: give it as `retoma keys new` printed it, "
                "with commas or line breaks between keys"
            )
        if (key := Key(bytes.fromhex(found[2]))).id != found[1]:
            raise InvalidArgument(f"key {found[1]} in {source} has been altered: copy it again")
        keys.append(key)
    if not keys:
        raise InvalidArgument(f"{source} holds no key: `retoma keys new` makes one")
    return keys
