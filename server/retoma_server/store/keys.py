"""Makes runs' keys from the time in microseconds and random bytes, so they sort by age."""

from random import getrandbits

LAST_KEY = b"\xff" * 16


def new_key(now: float) -> bytes:
    return (int(now * 1e6) << 72 | getrandbits(72)).to_bytes(16)


def first_key_at(moment: float) -> bytes:
    return (min(max(int(moment * 1e6), 0), 2**56 - 1) << 72).to_bytes(16)
