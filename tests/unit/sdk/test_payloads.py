import enum
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretStr, computed_field, model_validator

from retoma._payloads import codec
from retoma._payloads.codec import codec_for, encode_loose
from retoma._payloads.signature import Signature
from retoma._shared.errors import InvalidPayload, PayloadTooLarge

T = TypeVar("T")


class Color(enum.StrEnum):
    RED = "red"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Order(BaseModel):
    id: str
    cents: int = 0


class RushOrder(Order):
    courier: str


class Box(BaseModel, Generic[T]):
    item: T


class Aliased(BaseModel):
    model_config = ConfigDict(extra="forbid")
    order_id: str = Field(alias="orderId")
    inward: int = Field(validation_alias="in")
    outward: int = Field(serialization_alias="out")


class Tidied(BaseModel):
    at: datetime
    note: str = None

    @model_validator(mode="before")
    @classmethod
    def from_text(cls, raw):
        return {"at": raw} if isinstance(raw, str) else raw

    @computed_field
    def year(self) -> int:
        return self.at.year


class Login(BaseModel):
    password: SecretStr


class Tree(BaseModel):
    children: list["Tree"] = []


@dataclass(frozen=True)
class Scan:
    image: bytes
    tags: frozenset[str] = frozenset()


class Point(TypedDict):
    x: int


class Turn(TypedDict, total=False):
    content: str | Iterable[Point]
    name: str


def mutated():
    order = Order(id="a")
    order.cents = "many"
    return order


def nested(levels, wrap=lambda inner: [inner], value=0):
    for _ in range(levels):
        value = wrap(value)
    return value


def through(annotation, value):
    codec = codec_for(annotation)
    data = codec.encode(value, "it")
    assert jsonschema_rs.is_valid(codec.schema(), json.loads(data), validate_formats=True)
    return codec.decode(data, "it")


SURVIVORS = [
    (str, "a\0b 🙂"), (int, 2**63 + 1), (float, -0.0), (None, None), (bool, True),
    (Any, {"b": [2**63 + 1, 1.0, None, "\0"], "a": True}), (Decimal, Decimal("1.10")),
    (Decimal, Decimal("1E+30")), (bytes, b"\xff\0"), (Color, Color.RED),
    (Access, Access.READ | Access.WRITE), (dict[int, str], {1: "a"}), (UUID, UUID(int=5)),
    (datetime, datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=5, minutes=30)))),
    (datetime, datetime(2026, 1, 1)), (timedelta, timedelta(days=400, microseconds=1)),
    (tuple[int, str], (1, "a")), (set[int] | None, {3, 1}), (Literal["a", 1], 1),
    (list[Order], [Order(id="a")]), (Order | RushOrder, RushOrder(id="a", courier="b")),
    (Box[date], Box[date](item=date(2026, 1, 1))), (Scan, Scan(b"\xff", frozenset("ab"))),
    (Aliased, Aliased(**{"orderId": "a", "in": 1, "outward": 2})), (Point, {"x": 1}),
    (Tidied, Tidied(at=datetime(2026, 1, 1, tzinfo=UTC))), (Tree, Tree(children=[Tree()])),
    (Annotated[int, Field(gt=0), []], 1), (Any, nested(100)),
    (list[Turn] | None, [{"content": "hi"}, {"content": [{"x": 1}]}]),
]  # fmt: skip


@pytest.mark.parametrize(("annotation", "value"), SURVIVORS)
def test_values_come_back_equal_in_value_and_type(annotation, value):
    back = through(annotation, value)
    assert back == value
    assert type(back) is type(value)


REFUSALS = [
    (str, "a\ud800", "lone surrogate at index 1"),
    (list[Order], [Order.model_construct(id="\ud800")], r"at \[0\].id, has a lone surrogate"),
    (float, float("nan"), "NaN"),
    (float | None, float("nan"), "NaN"),
    (Any, {"score": [float("inf")]}, r"at score\[0\], is NaN or infinite"),
    (float, 2**63 + 1, "another value"),
    (int, "5", "valid integer; got str"),
    (int, True, "type bool and would come back as int"),
    (str, Color.RED, "type Color and would come back as str"),
    (Order, {"id": "a"}, "type dict and would come back as Order"),
    (Order, mutated(), "at cents, does not fit Order"),
    (Order, RushOrder(id="a", courier="b"), "type RushOrder and would come back as Order"),
    (Login, Login(password="hunter2"), "at password, is a secret"),
    (Point, {"x": 1, "y": 2}, "at y, would be lost"),
    (Box[bytes], Box[bytes](item=b"\xff"), "base64"),
    (Any, {1: "a"}, "keys of type int.*annotate"),
    (Any, [Decimal(1)], "Decimal.*annotate"),
    (Any, (1, 2), "tuple.*annotate"),
    (Any, Order(id="a"), "Order.*annotate"),
    (dict, {1: "a"}, "key of type int.*annotate"),
    (dict[str, Any], {"at": date(2026, 1, 1)}, "at at, is of type date.*annotate"),
    (list[Any], [object()], "cannot be written as JSON"),
    (Any, nested(101), "100 levels"),
    (list[Any], nested(5000), "100 levels"),
    (Tree, nested(300, lambda inner: Tree(children=[inner]), Tree()), "100 levels"),
    (list[int], ["hunter2" * 1000] * 100, r"at \[0\].*99 more"),
]


@pytest.mark.parametrize("case", range(len(REFUSALS)))
def test_what_would_change_is_refused_briefly_and_by_field(case):
    annotation, value, message = REFUSALS[case]
    with pytest.raises(InvalidPayload, match=f"^the input.*{message}") as caught:
        codec_for(annotation).encode(value, "the input")
    assert len(str(caught.value)) < 500
    assert "hunter2" not in str(caught.value)


def test_the_allowed_changes():
    assert repr(through(float, 5)) == "5.0"
    assert through(Box[int], Box(item=1)) == Box[int](item=1)
    repeated_hour = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Madrid"))
    assert through(datetime, repeated_hour).isoformat() == "2026-10-25T02:30:00+01:00"


LEAVES = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.binary(max_size=4),
    st.text(st.characters(exclude_categories=()), max_size=4), st.decimals(allow_nan=False),
    st.datetimes(timezones=st.none() | st.just(UTC)), st.sampled_from([*Color, *Access, 2**63 + 1]),
)  # fmt: skip
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner)
        | st.dictionaries(st.text(max_size=1) | st.integers(0, 2), inner, max_size=2)
    ),
    max_leaves=4,
)
LEAF_TYPES = [Any, int, str, bool, bytes, Decimal, datetime, Color, int | float, str | bytes | None]
TYPES = [
    form
    for leaf in LEAF_TYPES
    for form in (leaf, list[leaf], tuple[leaf], dict[str, leaf], dict[int, leaf])
]


def exact(value):
    if isinstance(value, dict):
        return dict, [(exact(key), exact(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exact(item) for item in value]
    return type(value), value.isoformat() if isinstance(value, datetime) else repr(value)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(VALUES)
def test_any_value_under_any_annotation_is_exact_or_refused(value):
    for annotation in TYPES:
        try:
            codec_for(annotation).encode(value, "it")
        except InvalidPayload:
            continue
        assert exact(through(annotation, value)) == exact(value)


@pytest.mark.parametrize(
    ("annotation", "data", "accepted"),
    [
        (int, b"5.0", True), (int, b'"5"', False), (bool, b"1", False), (set[int], b"[1,1]", True),
        (Tidied, b'"2026-01-01T00:00:00Z"', True), (Order, b'{"cents":1}', False),
        (Aliased, b'{"orderId":"a","in":1,"outward":2}', True), (Decimal, b"1.5", True),
    ],
)  # fmt: skip
def test_the_schema_and_the_decoder_agree(annotation, data, accepted):
    codec = codec_for(annotation)
    assert jsonschema_rs.is_valid(codec.schema(), json.loads(data)) is accepted
    if accepted:
        codec.decode(data, "it")
    else:
        with pytest.raises(InvalidPayload, match="does not fit"):
            codec.decode(data, "it")


def test_unreadable_data_is_refused():
    for data, message in [(b"", "JSON"), (b'"\xff"', "JSON"), (b"[" * 100_000, "levels deep")]:
        with pytest.raises(InvalidPayload, match=message):
            codec_for(Any).decode(data, "it")
    with pytest.raises(InvalidPayload):
        codec_for(int).encode(10**5000, "it")


def test_the_size_limit_counts_bytes(monkeypatch):
    monkeypatch.setattr(codec, "MAX_PAYLOAD_BYTES", 1000)
    assert len(codec_for(str).encode("é" * 499, "it")) == 1000
    for annotation, value in [(str, "é" * 501), (Any, ["é" * 500]), (list[str], ["é" * 500])]:
        with pytest.raises(PayloadTooLarge, match="1,004 bytes, over the limit of 1,000"):
            codec_for(annotation).encode(value, "it")


@pytest.mark.slow
def test_sets_encode_alike_under_any_hash_seed():
    program = """
from pydantic import BaseModel
from retoma._payloads.codec import codec_for, encode_loose
class Tagged(BaseModel):
    groups: dict[str, set[frozenset[str]] | None]
value = [Tagged(groups={"g": {frozenset("cab"), frozenset("zyx"), frozenset("nm")}})]
print(codec_for(list[Tagged]).encode(value, "it").decode(), encode_loose(value, "it").decode())
print(encode_loose(set("dcba"), "it").decode())
"""
    tagged = '[{"groups":{"g":[["a","b","c"],["m","n"],["x","y","z"]]}}]'
    for seed in "12":
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        output = subprocess.check_output(
            [sys.executable, "-c", program], env=environment, text=True
        )
        assert output.split() == [tagged, tagged, '["a","b","c","d"]']


@pytest.mark.parametrize(("annotation", "value"), SURVIVORS)
def test_loose_encoding_is_what_the_typed_receiver_expects(annotation, value):
    assert encode_loose(value, "it") == codec_for(annotation).encode(value, "it")


def test_loose_encoding_refuses_what_it_would_damage():
    for value in [
        Login(password="x"),
        [float("nan")],
        {1: 0, "1": 0},
        object(),
        [b""],
        nested(999),
    ]:
        with pytest.raises(InvalidPayload):
            encode_loose(value, "it")


def refund(order: "Later", cents: int = 5, note="", *, rush: bool = False) -> "list[Later]": ...


REFUND = Signature(refund, "refund")


@dataclass
class Later:
    id: int


def test_arguments_bind_to_parameter_order():
    order = Later(1)
    assert REFUND.encode_args((order,), {}) == [b'{"id":1}']
    assert REFUND.encode_args((), {"cents": 7, "order": order}) == REFUND.encode_args(
        (order, 7), {}
    )
    payloads = REFUND.encode_args((order,), {"rush": True})
    assert payloads == [b'{"id":1}', b"5", b'""', b"true"]
    assert REFUND.decode_args(payloads) == ([order, 5, ""], {"rush": True})
    assert REFUND.result.decode(b'[{"id":1}]', "it") == [order]
    assert REFUND.parameters()[1:3] == [("cents", {"type": "integer"}, False), ("note", {}, False)]
    assert REFUND.parameters()[0][2]
    assert not REFUND.variadic


def test_star_args():
    def total(unit: str, *amounts: Decimal): ...

    signature = Signature(total, "total")
    payloads = signature.encode_args(("EUR", Decimal(1), Decimal(2)), {})
    assert signature.decode_args(payloads) == (["EUR", Decimal(1), Decimal(2)], {})
    assert signature.variadic
    assert [(name, needed) for name, _, needed in signature.parameters()] == [
        ("unit", True),
        ("amounts", False),
    ]


def test_bad_calls_are_named():
    for args, kwargs, message in [
        ((), {}, "missing.*'order'"),
        ((Later(1), 1, "", True), {}, "too many"),
        ((Later(1),), {"cent": 1}, "'cent'"),
        ((Later(1), "1"), {}, "argument 'cents' of refund"),
    ]:
        with pytest.raises(InvalidPayload, match=message):
            REFUND.encode_args(args, kwargs)
    for payloads, message in [([], "missing.*'order'"), ([b"1"] * 5, "too many")]:
        with pytest.raises(InvalidPayload, match=message):
            REFUND.decode_args(payloads)


def test_unusable_signatures_are_explained():
    def unknown(order: "Nowhere"): ...  # noqa: F821
    def opaque(process: subprocess.Popen): ...

    for fn, message in [
        (unknown, "Nowhere.*top level"),
        (opaque, "argument 'process' of fn: Popen cannot be a payload type"),
        (lambda **options: None, r"\*\*options"),
        (lambda *rest, last: None, "move it before"),
    ]:
        with pytest.raises(InvalidPayload, match=message):
            Signature(fn, "fn").parameters()


def test_a_forgotten_await_is_named():
    async def call():
        return 1

    forgotten = call()
    for annotation in (int, Any):
        with pytest.raises(InvalidPayload, match="never awaited"):
            codec_for(annotation).encode(forgotten, "the result")
    forgotten.close()
