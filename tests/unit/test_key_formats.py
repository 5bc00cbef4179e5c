"""Keys and labels that all releases must agree on. Changing a value here needs a migration."""

import datetime
from decimal import Decimal
from hashlib import sha256
from uuid import UUID

import pytest

from celery_dlock.keys import Keys, checked_key
from celery_dlock.leases.label import read_label


def digest(text):
    return sha256(text.encode()).hexdigest()[:32]


def sync(account, full=False, *rest, **more):
    pass


@pytest.mark.parametrize(
    ("args", "kwargs", "text"),
    [
        ([42], {"full": False}, '"account":42'),
        (["é", True, 1.5], {"z": None}, '"*":[1.5],"account":"\\u00e9","full":true,"z":null'),
        ([{10: (1,), 9: {}}], {}, '"account":{"10":[1],"9":{}}'),
        ([Decimal("1.50")], {}, '"account":{"__type__":"decimal","__value__":"1.50"}'),
        ([b"\xff"], {}, '"account":{"__type__":"base64","__value__":"/w=="}'),
        (
            [UUID(int=1)],
            {},
            '"account":{"__type__":"uuid","__value__":{"hex":"00000000000000000000000000000001"}}',
        ),
        (
            [datetime.datetime(2027, 1, 2)],
            {},
            '"account":{"__type__":"datetime","__value__":"2027-01-02T00:00:00"}',
        ),
    ],
)
def test_the_default_key(args, kwargs, text):
    key = Keys("app.sync", sync, None, None, True).key(args, kwargs)
    assert key == f"app.sync:{digest(text)}"


def test_a_key_with_headers():
    keys = Keys("app.sync", sync, None, None, True, {"org", "user"})
    text = '"account":42;{"org":"a"}'
    assert keys.key([42], {}, {"Org": "a", "other": 1}) == f"app.sync:{digest(text)}"
    assert keys.key([42], {}, {"other": 1}) == Keys("app.sync", sync, None, None, True).key(
        [42], {}
    )


def test_a_long_key():
    assert checked_key("x" * 200) == "x" * 200
    assert checked_key("x" * 201) == f"{'x' * 167}~{digest('x' * 201)}"


def test_a_label_from_a_later_release_is_read():
    assert read_label('{"task":"t","novel":1}').task == "t"
