"""Generated payload types, and values for them."""

import dataclasses
import enum
import json
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from retoma import InvalidPayload
from retoma._payloads.codec import codec_for
from retoma._payloads.wire import body_of, payload_of, schema_text
from retoma_server.api.schemas import fits

pytestmark = pytest.mark.slow

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=250,
    suppress_health_check=list(HealthCheck),
)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Kind(NamedTuple):
    """An annotation, and a strategy for values that it describes."""

    annotation: Any
    values: st.SearchStrategy


ZONES = st.sampled_from([None, UTC, ZoneInfo("Europe/Madrid"), ZoneInfo("America/St_Johns")])
KEYS = [
    Kind(str, st.text(max_size=3)),
    Kind(int, st.integers()),
    Kind(date, st.dates()),
    Kind(UUID, st.uuids()),
    Kind(Colour, st.sampled_from(Colour)),
]
LEAVES = [
    *KEYS,
    Kind(bool, st.booleans()),
    Kind(float, st.floats(allow_nan=False, allow_infinity=False)),
    Kind(Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    Kind(datetime, st.datetimes(datetime(1990, 1, 1), datetime(2090, 1, 1), timezones=ZONES)),
    Kind(time, st.times()),
    Kind(timedelta, st.timedeltas(timedelta(-9999), timedelta(9999))),
    Kind(Literal["a", 1], st.sampled_from(["a", 1])),
    Kind(Annotated[int, Field(gt=0, le=9)], st.integers(1, 9)),
    Kind(Annotated[str, Field(pattern="^a+$", max_length=2)], st.sampled_from(["a", "aa"])),
    Kind(Annotated[Decimal, Field(ge=0, decimal_places=2)], st.decimals(0, 99, places=2)),
]


def containers(kind, key):
    item, lists = kind.annotation, st.lists(kind.values, max_size=2)
    dicts = st.dictionaries(key.values, kind.values, max_size=2)
    return st.sampled_from(
        [
            Kind(list[item], lists),
            Kind(tuple[item, ...], lists.map(tuple)),
            Kind(tuple[key.annotation, item], st.tuples(key.values, kind.values)),
            Kind(deque[item], st.builds(deque, lists, st.sampled_from([None, 2, 5]))),
            Kind(frozenset[key.annotation], st.frozensets(key.values, max_size=3)),
            Kind(dict[key.annotation, item], dicts),
            Kind(OrderedDict[key.annotation, item], dicts.map(OrderedDict)),
            Kind(Counter[key.annotation], st.lists(key.values, max_size=3).map(Counter)),
            Kind(defaultdict[str, list[item]], lists.map(lambda it: defaultdict(list, a=it))),
            Kind(item | None, st.none() | kind.values),
        ]
    )


def records(first, second):
    """Types with a required field, and one that may be left out."""
    optional = second.annotation | None
    fields = st.fixed_dictionaries(
        {"first_one": first.values}, optional={"second_one": st.none() | second.values}
    )
    declared = {"first_one": (first.annotation, ...), "second_one": (optional, None)}
    camel = ConfigDict(alias_generator=to_camel, validate_by_name=True, extra="forbid")
    classes = [
        create_model("Model", **declared),
        create_model("Camel", __config__=camel, **declared),
        dataclasses.make_dataclass(
            "Data", [("first_one", first[0]), ("second_one", optional, None)]
        ),
        TypedDict("Typed", {"first_one": first.annotation, "second_one": optional}, total=False),
    ]
    return st.sampled_from([Kind(it, fields.map(lambda f, it=it: it(**f))) for it in classes])


KINDS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.tuples(inner, st.sampled_from(KEYS)).flatmap(lambda pair: containers(*pair))
        | st.tuples(inner, inner).flatmap(lambda pair: records(*pair))
    ),
    max_leaves=4,
)


def everything_about(value):
    """Describe a value with all that a program could notice."""
    if isinstance(value, BaseModel):
        return type(value), everything_about(dict(value)), value.model_fields_set
    if dataclasses.is_dataclass(value):
        return type(value), everything_about(vars(value))
    if isinstance(value, dict):
        items = [everything_about(item) for item in value.items()]
        return type(value), items, getattr(value, "default_factory", None)
    if isinstance(value, list | tuple | deque):
        return type(value), list(map(everything_about, value)), getattr(value, "maxlen", None)
    return (frozenset, sorted(map(repr, value))) if isinstance(value, frozenset) else repr(value)


def stored(codec, value):
    return body_of(payload_of(codec.encode(value, "it")))


@seeded
@given(KINDS, st.data())
def test_a_value_of_its_type_arrives_as_it_was_sent(kind, data):
    codec, value = codec_for(kind.annotation), data.draw(kind.values)
    back = codec.decode(stored(codec, value), "it")
    assert everything_about(back) == everything_about(value)


@seeded
@given(KINDS, KINDS, st.data())
def test_a_value_of_another_type_arrives_as_it_was_sent_or_is_refused(kind, other, data):
    codec, value = codec_for(kind.annotation), data.draw(other.values)
    try:
        back = codec.decode(stored(codec, value), "it")
    except InvalidPayload:
        return
    is_widened = "float" in json.dumps(codec.schema()) and back == value
    assert is_widened or everything_about(back) == everything_about(value)


ODD = [None, True, 0, -5, 5.0, 1.5, "", "a", "7", "1.255", "2026-02-30", "2026-12-31", [], {}]


def damaged(document, data):
    """Replace, drop or add one part of a JSON document."""
    if isinstance(document, list | dict) and document and data.draw(st.integers(0, 3)):
        keys = list(document) if isinstance(document, dict) else range(len(document))
        key, how = data.draw(st.sampled_from(keys)), data.draw(st.integers(0, 4))
        if how == 0:
            del document[key]
        elif how == 1 and isinstance(document, dict):
            document[data.draw(st.sampled_from(["first_one", "firstOne", "other", "1"]))] = 1
        else:
            document[key] = damaged(document[key], data)
        return document
    return data.draw(st.sampled_from(ODD))


def accepts(check):
    try:
        check()
    except InvalidPayload:
        return False
    return True


@seeded
@given(KINDS, st.data())
def test_the_server_accepts_what_the_worker_does(kind, data):
    codec = codec_for(kind.annotation)
    schema, good = schema_text(codec), codec.encode(data.draw(kind.values), "it")
    for document in (json.loads(good), *(damaged(json.loads(good), data) for _ in range(5))):
        text = json.dumps(document).encode()
        by_server = accepts(lambda it=document: fits(it, schema, "it"))
        assert by_server == accepts(lambda it=text: codec.decode(it, "it")), text
