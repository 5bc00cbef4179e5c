import datetime
import enum
import json
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kombu.utils.json import dumps, loads

from celery_dlock import ConfigurationError
from celery_dlock.keys import Keys, checked_key

UNSET = object()


def function(a, b=2, *rest, c=UNSET, **more):
    pass


def key(*args, _args=None, _key=None, _json=True, **kwargs):
    return Keys("t", function, _args, _key, _json).key(args, kwargs)


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.uuids(),
    st.dates(),
    st.datetimes(),
    st.decimals(allow_nan=False),
)
names = st.text(max_size=3) | st.integers(-20, 20) | st.booleans() | st.none()
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(names, inner),
    max_leaves=8,
)


@given(values)
def test_sender_and_worker_agree(value):
    assert key(value) == key(loads(dumps(value)))


@given(values, values)
def test_calls_share_a_key_exactly_when_the_task_receives_the_same(one, other):
    def received(value):
        return json.dumps(json.loads(dumps(value)), sort_keys=True)

    assert (key(one) == key(other)) == (received(one) == received(other))


@given(st.dictionaries(st.text(), scalars), st.booleans())
def test_the_order_of_a_dict_does_not_matter(mapping, as_json):
    assert key(mapping, _json=as_json) == key(dict(reversed(mapping.items())), _json=as_json)


@given(st.text(st.characters(), min_size=1) | st.text("aé\ud800", min_size=150, max_size=300))
def test_any_text_gives_a_short_key_that_stands_for_itself(text):
    short = checked_key(text)
    assert len(short.encode()) <= 200
    assert checked_key(short) == short != checked_key(text + "x")


def test_ways_of_writing_one_call_share_a_key():
    assert key(1) == key(a=1) == key(1, 2) == key(b=2, a=1) == key(1, c=UNSET)
    assert key((1, 2)) == key([1, 2])
    assert key({1, 2, "x"}) == key({"x", 2, 1})


def test_unequal_calls_do_not():
    calls = [key(1), key("1"), key(True), key(1.0), key([1]), key(1, 3), key(1, 2, 3)]
    calls += [key(1, c=None), key(1, d=3), key(1, rest=[3]), key(1, **{"*": [3]}), key("1,2")]
    calls += [key({1: 0}, _json=False), key({"1": 0}, _json=False), key(1, 2.0)]
    assert len(set(calls)) == len(calls)


def test_lock_args_choose_what_counts():
    assert key(1, 5, _args=["a"]) == key(1, 6, _args=["a"]) != key(2, 5, _args=["a"])
    assert key(1, _args=["b"]) == key(5, b=2, _args=["b"]) == key(1, _args=[]) == "t"
    assert key(1, d=1, _args=["d"]) == key(2, d=1, e=2, _args=["d"]) != key(1, d=2, _args=["d"])
    assert key(1, 2, 3, _args=["rest"]) != key(1, 2, 4, _args=["rest"])
    assert key(1, d=1, _args=["more"]) != key(1, d=2, _args=["more"])


def test_lock_args_that_a_decorator_hides_are_refused():
    for hidden in (lambda session, account: None), (lambda *args, **kwargs: None):
        keys = Keys("t", hidden, ["account"], None, True)
        with pytest.raises(ConfigurationError, match="pass it by keyword"):
            keys.key([1], {})
        assert keys.key([], {"account": 1}) != keys.key([], {"account": 2})


class Colour(enum.IntEnum):
    RED = 1


@pytest.mark.parametrize(
    ("lock_key", "value", "expected"),
    [
        ("x:{a}:{b}", 1, "x:1:2"),
        ("{0}-{1:03d}", "{b}", "{b}-002"),
        ("{a[id]}", {"id": 7}, "7"),
        ("{a}", (1, {"z": 1, "y": 2}), '[1,{"y":2,"z":1}]'),
        ("{a}", Colour.RED, "1"),
        ("{a}", UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ("{a:%Y}", datetime.date(2027, 1, 2), "2027"),
        ("{a}", Decimal("1.50"), "1.50"),
        (lambda a: f"x{a}", 1, "x1"),
        (lambda a: f"{a}", (Colour.RED, {2: 3}), "[1, {'2': 3}]"),
        (lambda b, **_: b, 1, "2"),
        (lambda *args, **_: repr(args), 1, "(1, 2)"),
    ],
)
def test_lock_key(lock_key, value, expected):
    assert key(value, _key=lock_key) == key(a=value, _key=lock_key) == expected


@pytest.mark.parametrize("lock_key", [None, "{a}", "{a!r}", "{a[0]:d}", lambda a: int(a[0])])
def test_a_call_without_a_key_is_refused_and_its_arguments_stay_out_of_the_error(lock_key):
    with pytest.raises(ConfigurationError, match="lock_key") as caught:
        key(["hunter2", object()], _key=lock_key)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__suppress_context__
