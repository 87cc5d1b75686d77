"""Forms made from schemas, and JSON as text."""

import json
from decimal import Decimal
from enum import Enum
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from retoma import InvalidArgument, Signal
from retoma_server.web import jsontext
from retoma_server.web.console.forms import Form
from tests.web.shop import Decision


class Risk(Enum):
    LOW = "low"
    HIGH = "high"


class Address(BaseModel):
    city: str


class Review(BaseModel):
    risk: Risk
    cents: int
    rate: float = 0.5
    amount: Decimal
    note: str | None
    address: Address
    tags: list[str] = []
    parent: "Review | None" = None


def form_of(*kind):
    return Form(Signal("s", *kind)._schema, "s")


def test_a_single_question_becomes_the_buttons():
    assert form_of(Decision).buttons.choices == {"true": "Approve", "false": "Reject"}
    assert list(form_of(bool).buttons.choices.values()) == ["Yes", "No"]
    assert list(form_of(Literal["ship", "hold"]).buttons.choices.values()) == ["ship", "hold"]
    assert form_of().read({"v": "true"}) == "true"
    assert form_of(Decision).read({"v.0": "false", "v.1": ""}) == '{"approved":false}'
    with pytest.raises(InvalidArgument, match="Approved needs a value"):
        form_of(Decision).read({"v.1": "no button"})


def test_a_filled_form_is_the_exact_value():
    form = form_of(Review)
    filled = {"v.0": '"high"', "v.1": f" +0{2**64} ", "v.2": ".25", "v.3": "1.10", "v.5.0": 'a"b'}
    assert Review.model_validate_json(form.read(filled | {"v.6": '["x"]'})) == Review(
        risk=Risk.HIGH,
        cents=2**64,
        rate=0.25,
        amount=Decimal("1.10"),
        note=None,
        address=Address(city='a"b'),
        tags=["x"],
    )
    for name, text, said in [
        ("v.1", "1,000", "Cents is '1,000'"),
        ("v.1", "-", "Cents is '-'"),
        ("v.6", '[],"risk":"low"', "Tags is not JSON"),
    ]:
        with pytest.raises(InvalidArgument, match=said):
            form.read(filled | {name: text})


@pytest.mark.parametrize(
    "schema", ["", "true", "{", '{"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}}']
)
def test_a_schema_that_says_little_is_answered_in_json(schema):
    assert Form(schema, "s").read({"v": "[1]"}) == "[1]"


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(values), st.sampled_from([None, 1]))
def test_json_is_cut_and_laid_out_without_change(value, indent):
    text = json.dumps(value, indent=indent)
    assert [json.loads(part) for part in jsontext.parts(text)] == value
    assert jsontext.indented(text) == json.dumps(value, indent=2)
    assert json.loads(jsontext.embeddable(text)) == value
    assert json.loads(jsontext.embeddable(text + "}")) == text + "}"
