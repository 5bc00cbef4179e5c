"""Takes the place of `celery_dlock.worker.driver`, with one method for each `Effect`."""

from contextlib import suppress
from functools import partial
from itertools import count

from kombu.exceptions import OperationalError

from celery_dlock.compat.brokers import Prefetch
from celery_dlock.errors import StoreUnavailable
from celery_dlock.messages.context import DISPATCH_FIELD
from celery_dlock.messages.header import publish_with
from celery_dlock.stores.base import Claim
from celery_dlock.worker.admission import Admission
from celery_dlock.worker.driver import REVIEW_EVERY
from celery_dlock.worker.states import WAITING, Event, State


class TracedAdmission(Admission):
    def __init__(self, driver, worker):
        super().__init__(driver, worker.runtime)
        self._world = worker.world

    def handle(self, call, event):
        self._world.reached[call.state, event] += 1
        self._world.note("{} is {.name}, on {.name}", call.request.message, call.state, event)
        super().handle(call, event)


class Driver:
    def __init__(self, worker):
        self._worker, self._world = worker, worker.world
        self._wait_queue = worker.runtime.leases.wait_queue
        self.admission = TracedAdmission(self, worker)
        self._numbers = count(1)
        self._dispatched = {}
        self._to_restore = {}
        self._not_taken_back = set()
        """Calls whose republishing has failed, or is still under way."""
        self._is_reviewing = self._is_probing = False

    @property
    def is_stuck_with_too_many(self):
        waiting = sum(call.state in WAITING for call in self.admission.calls)
        return waiting > self._world.settings.max_waiting and any(
            call.state in WAITING for call in self._not_taken_back
        )

    def connect(self):
        self._prefetch = Prefetch(self._worker.qos, self._world.settings.max_waiting)
        self.admission.on_connect()

    def on_request(self, request):
        call = self.admission.on_arrival(request)
        if call.state is State.DISPATCHED:
            self._worker.to_pool(request, partial(self._on_decision, call))
        if not self._is_reviewing:
            self._is_reviewing = True
            self._world.call_later(
                self._world.random.random() * REVIEW_EVERY, self._worker, self._review
            )

    # The effects.

    def dispatch_at_once(self, call):
        self._prepare(call, is_at_once=True)

    def dispatch(self, call):
        self._prepare(call)
        self._worker.to_pool(call.request, partial(self._on_decision, call))

    def check_timeout(self, call):
        self._prepare(call)
        worker = self._worker
        self._world.spawn(worker, worker.trace, call.request, partial(self._on_decision, call))

    def recall(self, call):
        call.request.request_dict[DISPATCH_FIELD][1] = True

    def set_aside(self, call):
        self._prefetch.add(call)
        self._worker.apply_qos()

    def enqueue(self, call):
        call.join(self._wait_queue, partial(self._run_soon, self._on_turn))

    def dequeue(self, call):
        call.leave(self._wait_queue)

    def republish(self, call):
        self._not_taken_back.add(call)
        self._world.spawn(
            self._worker, self._republish, call, max(call.due_at - self._world.now, 0)
        )

    def acknowledge(self, call):
        call.request.acknowledge()

    def report_skip(self, call):
        """Nobody listens to Celery's events here."""

    def restore(self, call):
        self._to_restore[call] = None

    def forget(self, call):
        self._not_taken_back.discard(call)
        self._dispatched.pop(call.number, None)
        self._prefetch.discard(call)
        self._worker.apply_qos()

    # What is reported back.

    def _run_soon(self, function, *args):
        self._world.call_later(0.0005, self._worker, function, *args)

    def _prepare(self, call, is_at_once=False):
        if not is_at_once:
            self._prefetch.discard(call)
            self._worker.apply_qos()
        call.number = next(self._numbers)
        self._dispatched[call.number] = call
        context = call.dispatch_context("pipe", is_at_once)
        call.request.request_dict[DISPATCH_FIELD] = [tuple(context), False]

    def on_start(self, number):
        if call := self._dispatched.pop(number, None):
            call.request.time_start = self._world.now
            if not call.request.task.acks_late:
                call.request.acknowledge()
            self.admission.handle(call, Event.START)

    def _on_decision(self, call, decision):
        self._dispatched.pop(call.number, None)
        self._run_soon(self.admission.on_decision, call, decision)

    def _on_turn(self, call):
        self.admission.handle(call, Event.TURN)

    def _republish(self, call, delay):
        request, headers = call.request, call.request.message.headers
        options = {"task_id": request.id, "countdown": delay, "headers": headers}
        options |= {"retries": headers["retries"], "parent_id": headers["parent_id"]}
        header, was_published = call.next_header(delay), False
        with suppress(OperationalError):
            publish_with(header, request.id, request.task.apply_async, request.args, **options)
            was_published = True
        self._run_soon(self.admission.on_republished, call, was_published)

    def _review(self):
        if self.admission.connected_at:
            for call in sorted(self._to_restore, key=lambda call: -call.arrived_at):
                if not call.request.acknowledged:
                    self._world.broker.restore(call.request.delivery)
            self._to_restore.clear()
            for shard, key in self.admission.review().items():
                if not self._is_probing:
                    self._is_probing = True
                    self._world.spawn(self._worker, self._probe, shard, key)
        self._is_reviewing = bool(self.admission.calls or self._to_restore)
        if self._is_reviewing:
            self._world.call_later(REVIEW_EVERY, self._worker, self._review)

    def _probe(self, shard, key):
        with suppress(StoreUnavailable):
            self._worker.store.write(key, [Claim("probe", ttl=0.001)])
            self._run_soon(self.admission.on_store_back, shard)
        self._is_probing = False
