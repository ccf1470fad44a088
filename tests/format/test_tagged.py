import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from embzarr import InvalidCheckpointError, UsageError
from embzarr.format import tagged
from embzarr.format.root import RunRecord

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
KEYS = st.text() | st.sampled_from(["$int", "$map"]) | st.integers() | st.tuples(st.integers())
VALUES = st.recursive(
    LEAVES,
    lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(KEYS, v) | st.lists(KEYS).map(Counter),
    max_leaves=12,
)


@given(VALUES)
def test_values_come_back_the_same(value):
    text = json.dumps(tagged.encode(value, "x"), allow_nan=False)
    assert repr(tagged.decode(json.loads(text), "x")) == repr(value)


def test_the_tags():
    encoded = tagged.encode([2**53 - 1, 2**53, -float("inf"), (1,), {1: 2}], "x")
    assert encoded == [
        2**53 - 1,
        {"$int": str(2**53)},
        {"$float": "-inf"},
        {"$tuple": [1]},
        {"$map": [[1, 2]]},
    ]


@pytest.mark.parametrize(
    "value",
    [
        {"$float": "1"},
        {"$int": 1},
        {"$int": "1", "a": 1},
        {"$x": 1},
        {"$map": [[[], 1]]},
        {"$map": [[1, 1], [1, 2]]},
    ],
)
def test_malformed_tags(value):
    with pytest.raises(InvalidCheckpointError, match="json-tagged"):
        tagged.decode(value, "x")


@pytest.mark.parametrize("key", [float("nan"), (1, (float("nan"),))])
def test_a_nan_key_is_refused_before_it_is_written(key):
    with pytest.raises(UsageError, match="NaN"):
        tagged.encode({key: 1}, "x")


def test_metadata_may_nest_as_deep_as_the_format_allows():
    deepest = {"a": json.loads("[" * 60 + "]" * 60)}
    assert RunRecord.checked(0, deepest).metadata == deepest
    with pytest.raises(UsageError, match="limit-depth"):
        RunRecord.checked(0, {"a": [deepest["a"]]})


def test_metadata_that_contains_itself():
    loop = {}
    loop["again"] = loop
    with pytest.raises(UsageError, match="contains itself"):
        RunRecord.checked(0, loop)
