"""Which of a message's headers count, and what is made of them."""

import json
from datetime import datetime, timezone

import pytest
from celery import Celery
from hypothesis import example, given, settings

from celery_dlock import ConfigurationError, LockedTask, TaskSkipped
from celery_dlock.config.settings import read_header_rules
from celery_dlock.leases.label import read_label, write_label
from celery_dlock.messages.context import custom_headers
from celery_dlock.messages.delivery import Delivery
from celery_dlock.messages.header import fields_of, read_header
from harness.any_headers import headers


@pytest.mark.parametrize(
    ("name", "value", "counts"),
    [
        ("tenant", "acme", True),
        ("_schema_name", "acme", True),
        ("user_id", 1_800_000_000, True),
        ("chat", 1_800_000_000, True),
        ("timezone", "Europe/Oslo", True),
        ("business_date", "2027-01-04", True),
        ("price", 9.5, True),
        ("lang", "de", True),
        ("lang", "py", False),
        ("tenant", None, False),
        ("enqueued_at", 1_800_000_000, False),
        ("x-sent-time-ms", "1800000000123", False),
        ("queued", 1_800_000_000.25, False),
        ("queued", "2027-01-04T10:00:00.5+01:00", False),
        ("queued", datetime.now(timezone.utc), False),
        ("__django_structlog__", {"request_id": "1"}, False),
        ("Correlation-ID", "1", False),
        ("x-datadog-trace-id", "1", False),
        ("x-delivery-count", 2, False),
        ("redelivered", True, False),
    ],
)
def test_which_headers_count(name, value, counts):
    assert bool(read_header_rules({}).context_of(custom_headers({name: value}))) == counts


def test_any_number_of_headers_makes_a_small_context():
    rules, headers = read_header_rules({}), {f"header{number}": 1 for number in range(10_000)}
    assert len(str(rules.context_of(headers))) < 100
    assert rules.context_of(headers) != rules.context_of(headers | {"header7": 2})


def test_what_a_lock_key_gets_as_headers(dlock):
    app = Celery(set_as_current=False)

    def task(lock_key):
        options = {"base": LockedTask, "bind": True, "shared": False, "on_contention": "wait"}
        return app.task(lock_key=lock_key, **options)

    @task(lambda id, headers: f"{headers['org']}:{id}")
    def by_function(self, id):
        return self.lock.key

    @task("{headers[host]}")
    def fetch(self, headers):
        return self.lock.key

    assert by_function.apply([7], headers={"org": "a"}).get() == "a:7"
    assert fetch.apply([{"host": "argument"}], headers={"host": "header"}).get() == "argument"
    with pytest.raises(ConfigurationError, match="KeyError"):
        by_function(7)
    with dlock.held("a:7"), pytest.raises(TaskSkipped):
        by_function.apply([7], headers={"org": "a"}, on_contention="skip").get()


@pytest.mark.parametrize("value", [7, ["org", 7], {"org": 1}, "origin"])
def test_a_wrong_list_of_headers_is_refused(value):
    with pytest.raises(ConfigurationError, match="dlock_key_headers must be"):
        read_header_rules({"dlock_key_headers": value})


@settings(max_examples=300)
@given(headers)
@example({"headers": "text"})
def test_any_headers_are_read_and_can_be_written_again(given):
    delivery = Delivery.of_message("id", given)
    context = read_header_rules({}).context_of(delivery.custom_headers)
    label = write_label("task", "id", delivery.identity, delivery.header.call, context)
    assert read_label(label.encode().decode()).context == context
    assert not delivery.is_successor_of("an owner", "another id")
    written = json.loads(json.dumps({"dlock": fields_of(delivery.header)}, allow_nan=False))
    assert fields_of(read_header(written)) == fields_of(delivery.header)
