"""`unique`: a send is dropped if an equal call, its original, will serve it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from celery import Task, signals, uuid

from celery_dlock.compat import control
from celery_dlock.compat.tasks import publishes_as_given, shares_results
from celery_dlock.config.runtime import runtime_of
from celery_dlock.execution.attempt import Attempt
from celery_dlock.execution.decision import Action, Decision
from celery_dlock.execution.feature import Feature, Publish, kind_of
from celery_dlock.features import revocation
from celery_dlock.features.unique import queued
from celery_dlock.features.unique.equality import fixed_route
from celery_dlock.features.unique.receipts import Receipts
from celery_dlock.features.unique.send import Outcome, UniqueSend
from celery_dlock.leases.label import label_id
from celery_dlock.messages.context import custom_headers
from celery_dlock.messages.header import NAME, Header, fields_of, publish_with
from celery_dlock.messages.outgoing import InterceptingProducer, Outgoing
from celery_dlock.stores.base import Claim

_CANVAS_OPTIONS = ("task_id", "link", "link_error", "chord", "chain", "group_id")


class Unique(Feature):
    claims = {
        queued.SENDING: "a unique call is being published",
        queued.QUEUED: "{id} is queued, and stands for equal sends for up to {time}",
        queued.TERMS: "",
        queued.ALIVE: "",
    }

    def install(self) -> None:
        control.after_purge(queued.remove_all)

    def on_consumer_start(self, consumer: Any, on_stop: ExitStack) -> None:
        receipts = Receipts(runtime_of(consumer.app).leases.store)
        receipts.job.start()
        on_stop.callback(receipts.job.stop)
        signals.task_received.connect(receipts.receive, sender=consumer, weak=False)
        on_stop.callback(signals.task_received.disconnect, receipts.receive, sender=consumer)

    def call_behind(self, claim: Claim) -> tuple[None, str | None]:
        return None, queued.read(claim)[1] if kind_of(claim.name) == queued.QUEUED else None

    def handles_send(self, task: Task, options: Mapping[str, Any]) -> bool:
        # The attribute first, so that a task with a wrong option can still be sent.
        is_unique = task.unique and task.lock_options.unique
        return bool(is_unique) and not any(map(options.get, _CANVAS_OPTIONS))

    def send(self, task: Task, publish: Publish, args: Any, kwargs: Any, /, **options: Any) -> Any:
        ignored = bool(options.get("ignore_result", task.ignore_result))
        if task.app.conf.task_always_eager or not (ignored or shares_results(task.backend)):
            return publish(args, kwargs, **options)
        is_final = fixed_route(task) and publishes_as_given(task.app, publish)
        decide = _decide_at_once if is_final else _decide_at_publish
        original, result = decide(task, publish, args or (), kwargs or {}, options)
        if original:
            result = task.AsyncResult(original)
            result.ignored = ignored
        return result

    def applies_to(self, attempt: Attempt) -> bool:
        return bool(attempt.delivery.header.call)

    def may_give_up(self, attempt: Attempt, decision: Decision) -> bool:
        delivery = attempt.delivery
        if not queued.withdraw(attempt.store, delivery.header, label_id(delivery.id)):
            return False
        # The holder may have ended since the refusal, and a send been dropped for this call then.
        return attempt.look(decision.action is Action.TIME_OUT).action is decision.action

    def claims_at_grant(self, attempt: Attempt, owner: str) -> Sequence[Claim]:
        return queued.removals(attempt.delivery.header, label_id(attempt.delivery.id))

    def claims_at_end(self, attempt: Attempt) -> Sequence[Claim]:
        return () if attempt.hold else self.claims_at_grant(attempt, "")

    def after_waiting(self, attempt: Attempt) -> None:
        revocation.remove_pointer(attempt)


def _decide_at_once(
    task: Task, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> Outcome:
    """Before the message is built, which costs a duplicate more than asking the store does."""

    def publish_as(task_id: str, header: Header) -> Any:
        options["task_id"] = task_id
        return publish_with(header, task_id, publish, args, kwargs, **options)

    headers = custom_headers(options.get("headers") or {})
    return UniqueSend(task, options).send(args, kwargs, headers, publish_as)


def _decide_at_publish(
    task: Task, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> Outcome:
    """On the finished message, because an app's `send_task` or a receiver may add a tenant."""
    app, task_id, original = task.app, uuid(), None

    def intercept(message: Outgoing) -> None:
        nonlocal original

        def publish_as(_: str, header: Header) -> None:
            message.headers[NAME] = message.headers.get(NAME, {}) | fields_of(header)
            message.publish()

        if message.field("id") == task_id:
            send = UniqueSend(task, options | message.send_options(), task_id)
            headers = custom_headers(message.headers)
            original, _ = send.send(*message.arguments(), headers, publish_as)
        # Any other message is the `task-sent` event, which a dropped call must not have.
        elif not original:
            message.publish()

    given = options.get("producer") or options.get("publisher")
    if connection := options.pop("connection", None):
        given = app.amqp.Producer(connection, auto_declare=False)
    with app.producer_or_acquire(given) as producer:
        ours = {"task_id": task_id, "producer": InterceptingProducer(producer, intercept)}
        result = publish(args, kwargs, **options | ours)
    # Whoever collects a task's children would wait for ever for one that was not sent.
    parent = app.current_worker_task
    if original and parent and parent.request.children[-1:] == [result]:
        parent.request.children.pop()
    return original, result
