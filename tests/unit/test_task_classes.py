"""`base=LockedTask` in an app that has a task class of its own."""

from abc import ABC

import pytest
from celery import Celery, Task

from celery_dlock import ConfigurationError, LockedTask, TaskSkipped
from celery_dlock.execution import guards
from celery_dlock.features.unique import Unique


class AppTask(Task, ABC):
    acks_late = True
    autoretry_for = (KeyError,)

    def __init__(self):
        super().__init__()
        self.calls = []

    def __call__(self, *args, **kwargs):
        self.calls.append(args)
        return self.run(*args, **kwargs)

    def apply_async(self, args=None, kwargs=None, **options):
        return super().apply_async(args, kwargs, **options | {"headers": {"org": "sent"}})

    def apply(self, args=None, kwargs=None, **options):
        return super().apply(args, kwargs, **options | {"headers": {"org": "applied"}})


class LockedAppTask(AppTask, LockedTask):
    pass


class OwnCelery(Celery):
    task_cls = f"{__name__}:AppTask"


class Limited(LockedTask):
    lock_limit = 2


def new_app(cls=Celery, **options):
    return cls(broker="memory://", set_as_current=False, **options)


def assigned():
    app = new_app()
    app.Task = AppTask
    return app


@pytest.fixture(
    params=[
        pytest.param(lambda: new_app(task_cls=AppTask), id="task_cls"),
        pytest.param(assigned, id="assigned"),
        pytest.param(lambda: new_app(OwnCelery), id="subclass"),
        pytest.param(lambda: new_app(task_cls=LockedAppTask), id="locked"),
    ]
)
def app(request, dlock):
    with request.param() as app:
        yield app


def decorated(app, base=LockedTask):
    @app.task(base=base, shared=False, lazy=False)
    def sync(account):
        return account

    return sync


def class_based(app):
    class Sync(LockedTask):
        def run(self, account):
            return account

    return app.register_task(Sync())


def with_a_subclass(app):
    task = decorated(app, Limited)
    assert task.lock_options.lock_limit == 2
    return task


@pytest.fixture(params=[decorated, with_a_subclass, class_based])
def task(request, app):
    return request.param(app)


def assert_both_apply(task, dlock):
    assert task(1) == 1
    assert task.calls == [(1,)]
    assert task.acks_late
    assert hasattr(task, "_orig_run"), "autoretry_for is in effect"
    with dlock.held(task.s(1)), pytest.raises(TaskSkipped):
        task(1)


def test_both_classes_apply(task, dlock):
    assert_both_apply(task, dlock)


def test_the_lock_sees_what_the_apps_class_adds_to_a_call(task, monkeypatch):
    monkeypatch.setattr(guards, "guard_apply", lambda *arguments: arguments[-1].get("headers"))
    monkeypatch.setattr(Unique, "handles_send", lambda *_: True)
    monkeypatch.setattr(Unique, "send", lambda *_, **options: options.get("headers"))
    assert task.delay(1) == {"org": "sent"}
    assert task.apply([1]) == {"org": "applied"}


def test_a_tasks_own_base_overrides_the_apps_class(app):
    task = decorated(app, type("Early", (LockedTask,), {"acks_late": False}))
    assert (task.acks_late, task.calls) == (False, [])


@pytest.mark.parametrize("bases", [(LockedTask, AppTask), (AppTask, LockedTask)])
def test_a_base_that_combines_the_two_by_hand_still_works(dlock, bases):
    app = new_app(task_cls=AppTask)
    assert_both_apply(decorated(app, type("Both", bases, {})), dlock)


def test_lock_options_of_the_apps_class_apply():
    assert decorated(new_app(task_cls=Limited)).lock_options.lock_limit == 2


def test_a_plain_base_and_celerys_own_tasks_stay_unlocked(app):
    assert not isinstance(decorated(app, Task), LockedTask | AppTask)
    builtins = [task for name, task in app.tasks.items() if name.startswith("celery.")]
    assert len(builtins) >= 9
    assert all(isinstance(t, AppTask) and not isinstance(t, LockedTask) for t in builtins)


def test_one_apps_class_does_not_reach_another_app(app):
    task, other = class_based(app), new_app()
    assert not isinstance(decorated(other), AppTask)
    assert not isinstance(other.register_task(type(task)()), AppTask)


def test_a_task_that_binds_itself_to_the_current_app_can_be_called(dlock):
    class Unregistered(LockedTask):
        name = "unregistered"

        def run(self):
            return self.lock.key

    assert Unregistered()() == "unregistered"


def test_bases_that_cannot_be_combined_are_refused():
    one, other = type("One", (Task,), {}), type("Other", (Task,), {})
    app = new_app(task_cls=type("Forward", (one, other), {}))
    with pytest.raises(ConfigurationError, match="same order"):
        decorated(app, type("Backward", (LockedTask, other, one), {}))


def test_an_app_class_that_is_another_lock_is_left_out():
    singleton = type("Singleton", (Task,), {"__module__": "celery_singleton.singleton"})
    app = Celery(task_cls=singleton, set_as_current=False)

    @app.task(base=LockedTask, shared=False)
    def moved():
        pass

    assert not isinstance(moved._get_current_object(), singleton)
