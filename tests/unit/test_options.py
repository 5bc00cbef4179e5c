"""Options and settings as people write them."""

from datetime import timedelta

import pytest
from celery import Celery, Task

from celery_dlock import ConfigurationError, LockedTask
from celery_dlock.config.settings import read_settings
from harness.app import Order


def task_with(base=LockedTask, **options):
    app = Celery(broker="memory://", set_as_current=False)

    @app.task(base=base, name="t", shared=False, **options)
    def task(one, two=2):
        return "ran"

    return task


def settings_of(**conf):
    app = Celery(set_as_current=False)
    app.conf.update(conf)
    return read_settings(app)


def test_untidy_options_work_like_clean_ones():
    options = task_with(
        on_contention=" WAIT",
        lock_args="one",
        lock_wait_timeout="2.5",
        lock_limit="3",
        unique="False",
        unique_for=timedelta(minutes=1),
        on_lock_lost="Continue",
    ).lock_options
    assert (options.on_contention, options.lock_wait_timeout, options.lock_limit) == (
        "wait",
        2.5,
        3,
    )
    assert (options.unique, options.unique_for, options.on_lock_lost) == (False, 60, "continue")
    assert options.keys.key([1, 2], {}) == options.keys.key([1, 3], {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_contention": "block"}, "on_contention must be one of 'skip', 'retry', 'wait'"),
        ({"lock_args": ["one"]}, "set on_contention"),
        ({"lock_args": []}, "set on_contention"),
        ({"lock_key": "{one}{two}"}, "set on_contention"),
        (
            {"lock_args": ["three"]},
            "lock_args names 'three', but the task's arguments are one, two",
        ),
        ({"lock_key": "{three}"}, "lock_key names 'three'"),
        ({"lock_key": lambda three: ""}, "lock_key names 'three'"),
        ({"lock_key": "{one"}, "not a format string"),
        ({"lock_key": 5}, "a format string or a function"),
        ({"lock_key": "k", "lock_args": []}, "drop lock_args"),
        ({"lock_limit": 0}, "lock_limit must be a whole number"),
        ({"lock_limit": 2, "lock_min_hold": 1}, "lock_limit of 1"),
        ({"lock_wait_timeout": "soon"}, "lock_wait_timeout must be seconds"),
        ({"lock_retry_delay": float("nan")}, "lock_retry_delay must be seconds"),
        ({"unique": "perhaps"}, "unique must be True, False or 'key'"),
        ({"unique_on": ["one"]}, "another library's option"),
        ({"lock_timeout": 60}, "dlock_lease for a dead holder"),
        ({"on_contension": "wait"}, "Did you mean on_contention"),
    ],
)
def test_a_wrong_option_names_itself_and_the_body_does_not_run(options, message):
    task = task_with(**options)
    for call in lambda: task(1), lambda: task.apply([1]).get():
        with pytest.raises(ConfigurationError, match=f"Task t: .*{message}"):
            call()


def test_a_typo_on_a_base_class_is_found_and_an_attribute_of_ones_own_is_none():
    assert task_with(unique_id=1)(1) == "ran"
    with pytest.raises(ConfigurationError, match="Did you mean lock_key"):
        task_with(base=type("Base", (LockedTask,), {"lock_keys": lambda one: one}))(1)


def test_an_async_body_is_refused():
    async def body():
        pass

    app = Celery(broker="memory://", set_as_current=False)
    with pytest.raises(ConfigurationError, match=r"asyncio\.run"):
        app.task(base=LockedTask, shared=False)(body)()


@pytest.mark.parametrize("lock_key", ["o:{order.number}", lambda order: f"o:{order.number}"])
def test_with_pydantic_a_lock_key_sees_the_model(lock_key):
    app = Celery(broker="memory://", set_as_current=False)

    @app.task(base=LockedTask, shared=False, pydantic=True, lock_key=lock_key, on_contention="wait")
    def ship(order: Order | None):
        return ship.lock.key

    assert ship({"number": 1}) == ship(Order(number=1)) == "o:1"


def test_an_annotation_around_run_applies():
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.task_annotations = {"*": {"@run": lambda run: lambda self: [run(self)]}}

    @app.task(base=LockedTask, shared=False, bind=True, name="t")
    def task(self):
        return self.lock.key

    assert task() == ["t"]


def test_reading_options_leaves_celerys_base_class_unbound():
    assert task_with()(1) == "ran"
    assert not Task.__bound__


def test_settings_from_the_environment_under_a_namespace():
    app = Celery(set_as_current=False)
    source = {
        "CELERY_DLOCK_URL": " REDIS://host:1/2 ",
        "CELERY_DLOCK_LEASE": "7",
        "CELERY_DLOCK_PREFIX": None,
        "DLOCK_MAX_WAITING": None,
        "DLOCK_URL": "the project's own",
        "DLOCK_HOST": "the project's own",
        "DEADLOCK_PREFIX": "the project's own",
        "CELERY_DLOCK_OPTIONS": '{"client_name": "locks"}',
    }
    app.config_from_object(source, namespace="CELERY")
    settings = read_settings(app)
    assert (settings.lease, settings.options) == (7, {"client_name": "locks"})
    assert settings.open_store().address == "redis://host:1/2"


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"broker_url": "amqp://host"}, "Set dlock_url"),
        ({"dlock_url": "memory://", "dlock_lease": 0.5}, "dlock_lease must be .* from 1 s"),
        ({"dlock_url": "sentinel://:hunter2@a:1;b:1"}, "needs its scheme"),
        ({"dlock_url": "redlock+redis://a/0;redis://a/1;redis://b/0"}, "different servers"),
        ({"broker_url": "redis://:hunter2/x@host"}, "Celery cannot use broker_url"),
        ({"result_backend": "redis://host/hunter2"}, "Celery cannot use result_backend"),
        ({"dlock_url": "host:6379"}, "must start with one of"),
        ({"dlock_url": "redis://:hunter2@host:port"}, "malformed"),
        ({"dlock_url": "redis://:hunter2@host/one"}, "malformed"),
        ({"dlock_url": "zookeeper://u:hunter2@host:port"}, "host:port"),
        ({"dlock_url": "zookeeper://u:hunter2@host/app?timeout=5"}, "takes no query"),
        ({"broker_url": "redis://host", "dlock_uri": "hunter2"}, "Did you mean dlock_url"),
        ({"dlock_url": None, "dlock_uri": "hunter2"}, "Did you mean dlock_url"),
        ({"broker_url": "redis://host", "DLOCK_URL": "hunter2"}, "Did you mean dlock_url"),
        ({"dlock_url": "memory://", "dlock_lease_time": 5}, "Did you mean dlock_lease"),
        ({"dlock_url": "redis://host", "dlock_options": {"socket_timeout": "5s"}}, "of seconds"),
        ({"dlock_url": "redis://h", "dlock_options": {"credential_provider": "no.No"}}, "imported"),
        ({"dlock_url": "redis://host", "dlock_options": {"pasword": "hunter2"}}, "pasword"),
    ],
)
def test_a_wrong_setting_says_what_to_do_and_shows_no_password(conf, message):
    with pytest.raises(ConfigurationError, match=message) as caught:
        settings_of(**conf).open_store()
    assert "hunter2" not in str(caught.value)
