"""Real locked tasks, with a model of what Celery does to send and to trace a call."""

from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

from celery import Celery, states
from celery.exceptions import Reject, Retry
from greenlet import getcurrent
from kombu.exceptions import OperationalError

from celery_dlock import LockedTask, LockLost, LockTimeout
from celery_dlock.features.unique import send as unique_send
from celery_dlock.messages import header
from simulator.broker import Message

CHECK_LOCK_EVERY = 0.1
UNRELATED = SimpleNamespace(name="unrelated", acks_late=False)
"""A task that has no lock."""


class BodyFailed(Exception):
    pass


class Outcome(NamedTuple):
    """The fields of a tracer's result that the library reads."""

    info: object = None
    retstr: object = None


def current_world():
    return getcurrent().process.world


class App(Celery):
    def send_task(self, name, args, kwargs, task_id=None, countdown=None, **options):
        world, parent = current_world(), getcurrent().task_id
        due = world.now + countdown if countdown else 0
        headers = {
            **(options.get("headers") or {}),
            "id": task_id or unique_send.uuid(),
            "retries": options.get("retries", 0),
            "parent_id": options.get("parent_id") or parent,
            "eta": due or None,
        }
        header._stamp(headers, None, options)
        world.broker.publish(Message(options["task_type"], tuple(args), headers, due))
        return SimpleNamespace(id=headers["id"], is_original=False)


class Backend:
    """The library stores only skips here."""

    def get_state(self, task_id):
        return states.PENDING

    def store_result(self, task_id, result, state, request):
        current_world().observer.on_skip((task_id, request.retries))


class SimulatedTask(LockedTask):
    backend = Backend()

    def AsyncResult(self, task_id):
        return SimpleNamespace(id=task_id, is_original=True)


app = App("simulator", set_as_current=False)


@cache
def locked_task(**options):
    """Making a task takes as long as a schedule, so each is made once."""
    name = "task" + "".join(f"-{value}" for value in options.values())
    fixed = {"lock_key": "{key}", "lock_retry_delay": 0.3, "lock_retry_delay_max": 1}
    make = app.task(
        base=SimulatedTask, bind=True, shared=False, lazy=False, name=name, **fixed, **options
    )
    task = make(body)
    task.__trace__ = lambda *call: trace(task, *call)
    return task


def send(world, task, args, tenant, countdown=None):
    is_successor = bool(getcurrent().task_id)
    began, headers = world.now, {"tenant": tenant} if tenant else None
    try:
        result = task.apply_async(args, countdown=countdown, headers=headers)
    except OperationalError:
        return None
    if result.is_original:
        world.observer.on_dropped_send(
            result.id, task, args, tenant, began, countdown, is_successor
        )
    return result.id


def body(self, key, variant):
    world = current_world()
    draw = world.random
    luck, seconds = draw.random(), world.longest_body * draw.random() ** 3
    world.faults.aim_at_holder(seconds)
    _work(world, self.lock, seconds)
    if luck < 0.1:
        raise BodyFailed
    if luck < 0.2 and self.request.retries < 2:
        raise self.retry(countdown=draw.choice((0.01, 0.5)))
    if luck > 0.8 and world.successors_left:
        world.successors_left -= 1
        tenant = self.request.get("tenant")
        send(world, self, (key, variant), tenant, draw.choice((None, None, 0.3)))
        _work(world, self.lock, draw.random() * 0.05)


def _work(world, lock, seconds):
    """Looks at its lock as often as the watchdog would."""
    lock.check()
    with world.observer.working(lock):
        while seconds > 0:
            world.sleep(min(seconds, CHECK_LOCK_EVERY))
            seconds -= CHECK_LOCK_EVERY
            lock.check()


def trace(task, task_id, args, kwargs, request):
    """Celery's tracer: the hooks, the body, and the state that it stores."""
    world, thread = current_world(), getcurrent()
    task.push_request(request, args=args, kwargs=kwargs, called_directly=False)
    slot, thread.slot, thread.task_id = thread.slot, None, task_id
    run = error = None
    try:
        try:
            task.before_start(task_id, args, kwargs)
            run = world.observer.on_start(thread.delivery, task.lock)
            task.run(*args, **kwargs)
        except (BodyFailed, LockLost, LockTimeout, Reject, Retry) as raised:
            error = raised
        is_requeued = isinstance(error, Reject) and error.requeue
        if run:
            world.observer.on_end(run, error, is_requeued)
        else:
            world.observer.on_timeout(thread.delivery.message)
        if not isinstance(error, Reject | Retry):
            task.after_return(states.SUCCESS, None, task_id, args, kwargs, None)
        return Outcome(SimpleNamespace(retval=error), "requeue" if is_requeued else None)
    finally:
        thread.slot = slot
        task.pop_request()
