"""Lets any number of beats run: each tick of a locked task is sent by the first to claim it."""

from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime, time, timedelta
from functools import partial
from time import monotonic
from typing import Any

from celery import signals, states, uuid
from celery.result import EagerResult
from celery.schedules import crontab

from celery_dlock.config.options import is_locked
from celery_dlock.config.runtime import runtime_of
from celery_dlock.config.settings import read_header_rules
from celery_dlock.errors import TaskSkipped, fit_for_a_log
from celery_dlock.execution.feature import Feature
from celery_dlock.features.unique.equality import ROUTING
from celery_dlock.keys import Unstable, canonical, checked_key, digest
from celery_dlock.leases.events import logger
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.label import write_label
from celery_dlock.messages.context import CallContext, custom_headers
from celery_dlock.stores.base import AcquireRequest, Claim, Granted, Refused, Store

TICK = "tick"
CLOCK_ALLOWANCE = 600
LONGEST_SEND = 30
_CRON_FIELDS = ("minute", "hour", "day_of_week", "day_of_month", "month_of_year")
_left_to_others: ContextVar[set[str]] = ContextVar("dlock_ticks")
"""While an entry is being applied, the keys on which another beat came first."""


class Beat(Feature):
    claims = {TICK: "a beat has sent this tick"}


# At import and not in `install`, because beat may bind no task until its first tick is due.
@signals.beat_init.connect(weak=False)  # type: ignore[untyped-decorator]
def _share_ticks(sender: Any, **_: object) -> None:
    scheduler = sender.scheduler
    # Unlike `apply_entry`, this method lets a failed publish show.
    scheduler.apply_async = partial(_send_once, scheduler, scheduler.apply_async, new_id())
    scheduler.apply_entry = partial(_apply_whole, scheduler.apply_entry)


def _apply_whole(apply_entry: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A scheduler may send one tick for each tenant. If a beat took over halfway through those,
    its claim would keep the other beat's next tick from the first half.
    """
    token = _left_to_others.set(set())
    try:
        return apply_entry(*args, **kwargs)
    finally:
        _left_to_others.reset(token)


def _send_once(
    scheduler: Any, send: Callable[..., Any], beat: str, entry: Any, *args: Any, **kwargs: Any
) -> Any:
    if not is_locked(scheduler.app.tasks.get(entry.task)):
        return send(entry, *args, **kwargs)
    started, left_to_others = monotonic(), _left_to_others.get(set())
    try:
        headers = custom_headers(entry.options.get("headers") or {})
        context = read_header_rules(scheduler.app.conf).context_of(headers)
        key = checked_key(f"beat:{entry.task}:{_identity(entry, context)}")
        claim = _claim(entry.schedule, beat)
        # A beat's own claim does not refuse it: its scheduler knows best when the entry is due.
        # The hold keeps other beats out until the claim, which only a publish earns, is written.
        request = AcquireRequest(
            key, new_id(), label=write_label(entry.task), conditions={claim.name: claim.value}
        )
        store = runtime_of(scheduler.app).leases.store
        is_ours = key not in left_to_others and _take_tick(store, request, claim)
    except Exception as error:
        logger.warning(
            "Sending %s without knowing whether another beat has. %s",
            entry.name,
            fit_for_a_log(error),
        )
        return send(entry, *args, **kwargs)
    if not is_ours:
        left_to_others.add(key)
        logger.info("Not sending %s: another beat has sent this tick.", entry.name)
        if kwargs.get("advance", True):
            scheduler.reserve(entry)
        # Schedulers count on a result, if only to log its id.
        skipped = TaskSkipped(f"Another beat has sent this tick of {entry.name}.")
        return EagerResult(uuid(), skipped, states.REVOKED, name=entry.task)
    claims = []
    try:
        result = send(entry, *args, **kwargs)
        claims.append(claim._replace(ttl=max(claim.ttl - (monotonic() - started), 0.001)))
        return result
    finally:
        try:
            store.release(key, request.owner, claims)
        except Exception as error:
            logger.warning(
                "Another beat may send this tick of %s too. %s", entry.name, fit_for_a_log(error)
            )


def _take_tick(store: Store, request: AcquireRequest, claim: Claim) -> bool:
    answer = store.acquire(request)
    for holder in answer.snapshot.holders if isinstance(answer, Refused) else ():
        # A beat that died while it was sending must cost one tick, and not a lease of them.
        if holder.age > min(claim.ttl, LONGEST_SEND):
            store.release(request.key, holder.owner)
            answer = store.acquire(request)
    return isinstance(answer, Granted)


def _identity(entry: Any, context: CallContext) -> str:
    schedule = entry.schedule
    if isinstance(schedule, crontab):
        when = [*(sorted(getattr(schedule, field)) for field in _CRON_FIELDS), str(schedule.tz)]
    else:
        when = [getattr(schedule, "seconds", None) or str(schedule)]
    route = [entry.options.get(name) for name in ROUTING]
    keywords = [part for pair in sorted((entry.kwargs or {}).items()) for part in pair]
    parts = [entry.name, when, *route, list(map(_form, entry.args or ())), *keywords]
    if context:
        parts.append(context)
    return digest(" ".join(map(_form, parts)))


def _form(value: object) -> str:
    try:
        return canonical(value)
    except Unstable:
        return str(getattr(value, "name", type(value).__name__))


def _claim(schedule: Any, beat: str) -> Claim:
    now = schedule.maybe_make_aware(schedule.now()).astimezone(schedule.tz)
    # A schedule that has an end gives None at its last tick.
    remaining = (schedule.remaining_estimate(now) or timedelta()).total_seconds()
    if isinstance(schedule, crontab):
        instant = int(_last_instant(schedule, now).timestamp())
        return Claim(f"{TICK}-{instant}", beat, max(remaining, 0) + CLOCK_ALLOWANCE)
    if remaining <= 0:
        return Claim(TICK, beat, getattr(schedule, "seconds", CLOCK_ALLOWANCE))
    # A little short of the period, so that a restarted beat does not meet its former claim.
    return Claim(TICK, beat, remaining - min(remaining / 10, 5))


def _last_instant(schedule: crontab, now: datetime) -> datetime:
    """The scheduled minute that a tick sent now stands for, even if the beat is late."""
    minutes = sorted((time(h, m) for h in schedule.hour for m in schedule.minute), reverse=True)
    for days_ago in range(366 * 40):
        day = now - timedelta(days=days_ago) if days_ago else now
        if (
            day.month in schedule.month_of_year
            and day.day in schedule.day_of_month
            and day.isoweekday() % 7 in schedule.day_of_week
        ):
            for minute in minutes:
                if days_ago or minute <= now.time():
                    return day.replace(hour=minute.hour, minute=minute.minute, second=0)
    return now.replace(second=0)
