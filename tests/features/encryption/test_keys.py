"""Keys are read as people save them, and are never repeated in a message."""

import os

import pytest

from retoma import InvalidArgument
from retoma_server.store.encryption.aes import AesCipher
from retoma_server.store.encryption.keys import Key, read_keys
from retoma_server.store.errors import Rejected

A, B = Key(), Key()


@pytest.mark.parametrize(
    "saved", ["{},{}", "{}, {}\n", "\ufeff{}\r\n{}\r\n", "# new\n{}  # since May\n\n{},\n"]
)
def test_a_file_of_keys(tmp_path, saved):
    (path := tmp_path / "keys").write_bytes(saved.format(A.text, B.text).encode())
    assert read_keys(None, path) == [A, B]


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (b"\n", "holds no key"),
        (A.text[:-1].encode(), "entry 1 .* is not a key"),
        (f"{B.text},{A.secret.hex()}".encode(), "entry 2 .* is not a key"),
        (f"rk_{B.id}_{A.secret.hex()}".encode(), f"key {B.id} .* has been altered"),
        (A.text.encode("utf-16"), "not UTF-8"),
    ],
    ids=["empty", "cut", "bare", "altered", "utf-16"],
)
def test_a_bad_file_is_refused_without_quoting_it(tmp_path, saved, said):
    (path := tmp_path / "keys").write_bytes(saved)
    with pytest.raises(InvalidArgument, match=said) as refusal:
        read_keys(None, path)
    assert A.secret.hex()[:16] not in str(refusal.value)


def test_a_key_in_place_of_a_path_is_not_quoted(tmp_path):
    with pytest.raises(InvalidArgument, match="cannot be read") as refusal:
        read_keys(None, tmp_path / A.text)
    assert A.secret.hex() not in f"{refusal.value} {A!r}"


@pytest.mark.parametrize(
    "value", [b"", b"\0", b"short", b"again " * 5000, os.urandom(5000)], ids=len
)
def test_a_value_decrypts_only_in_its_own_row(value):
    stored = AesCipher([A]).encrypt(value, b"run", "history 1")
    assert stored != AesCipher([A]).encrypt(value, b"run", "history 1")
    assert len(value) / 4 < len(stored) <= len(value) + 38
    reader = AesCipher([B, A])
    assert reader.decrypt(stored, b"run", "history 1") == value
    for altered in [
        (stored, b"other", "history 1"),
        (stored, b"run", "history 2"),
        (stored[:-1], b"run", "history 1"),
    ]:
        with pytest.raises(Rejected):
            reader.decrypt(*altered)
