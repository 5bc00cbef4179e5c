"""Any number of beats, and one run a tick."""

import os
import shutil
import subprocess
import sys
import time
from datetime import datetime, timedelta, timezone
from unittest import mock

import pytest
from celery import schedules
from celery.beat import Scheduler, Service
from celery.schedules import BaseSchedule, crontab
from celery.signals import beat_init

from celery_dlock import TaskSkipped
from harness.marks import on_both_stores
from harness.processes import until
from harness.proxy import Proxy

PERIOD = 1
DJANGO_SETTINGS = """
SECRET_KEY = "test"
USE_TZ = True
INSTALLED_APPS = ["django_celery_beat"]
import os
SQLITE = {"ENGINE": "django.db.backends.sqlite3", "OPTIONS": {"transaction_mode": "IMMEDIATE"}}
DATABASES = {"default": {"NAME": os.environ.get("DATABASE", "beat.sqlite3"), **SQLITE}}
"""


@pytest.fixture(params=["default", "django"])
def start_beat(request, site):
    arguments, env = ["beat", "-l", "INFO"], {}
    if request.param == "django":
        (site.folder / "beat_settings.py").write_text(DJANGO_SETTINGS)
        env = {"DJANGO_SETTINGS_MODULE": "beat_settings"}
        migrate = [sys.executable, "-m", "django", "migrate", "--settings", "beat_settings"]
        subprocess.run(migrate, cwd=site.folder, check=True, capture_output=True)
        arguments += ["-S", "django_celery_beat.schedulers:DatabaseScheduler"]

    def start(file="%name", **options):
        options["env"] = env | options.get("env", {})
        if env and (database := options["env"].get("DATABASE")):
            shutil.copy(site.folder / "beat.sqlite3", site.folder / database)
        beat = site.celery(*arguments, "-s", file, ready_text="beat: Starting", **options)
        beat.ready()
        return beat

    return start


def schedule(site, when, **script):
    entry = {"task": "work", "schedule": when, "args": ["k"], "kwargs": script}
    site.configure(beat_schedule={"tick": entry})


def queued(site):
    return site.broker.client.llen(site.conf["task_default_queue"])


def ticks(beat):
    return beat.logs().count("Sending due task tick")


def sent(beat):
    return ticks(beat) - beat.logs().count("Not sending tick")


@on_both_stores
def test_three_beats_send_once_a_period_and_a_survivor_takes_over(site, start_beat):
    schedule(site, PERIOD)
    beats = [start_beat() for _ in range(3)]
    site.worker(slots=1)
    until(lambda: sum(map(ticks, beats)) >= 9)
    while len(beats) > 1:
        beats.pop(beats.index(max(beats, key=sent))).kill()
        site.wait_for("start", len(site.seen("start")) + 2)
    times = [note.at for note in site.seen("published")]
    # A claim lasts nine tenths of a period, and the first publish may have been slow.
    assert len(times) <= (times[-1] - times[0]) / (PERIOD * 0.9) + 2


@on_both_stores
def test_two_beats_send_a_crontab_once(site, start_beat):
    schedule(site, crontab())
    # Every minute is too slow for a test, so the beats' clocks skip to the next.
    clock = site.folder / "clock"
    clock.touch()
    site.configure(beat_max_loop_interval=0.2)
    # With one database, the second beat may see that the tick was sent and never try.
    beats = [start_beat(env={"CLOCK_FILE": clock, "DATABASE": name}) for name in "ab"]
    site.wait_for("beat_init", 2)
    os.utime(clock, (0, time.time() + 120))
    until(lambda: all(map(ticks, beats)) and sum(map(sent, beats)) == 1)


@on_both_stores
def test_a_lone_beat_drops_no_tick_through_a_restart_and_a_new_schedule(site, start_beat):
    for period in PERIOD, PERIOD, PERIOD / 2:
        schedule(site, period)
        beat = start_beat("lone")
        until(lambda beat=beat: ticks(beat) >= 2)
        before = len(site.seen("published"))
        site.wait_for("published", before + 1)
        # Beat exits by raising in its signal handler, which a bare `except` in kazoo can swallow.
        until(lambda beat=beat: beat.signal("SIGTERM") or beat.status == "exited")
        assert sent(beat) == ticks(beat)


def test_a_tick_during_the_previous_run_is_a_quiet_skip(site):
    schedule(site, 0.3, gate="go")
    worker = site.worker(arguments=["--beat"])
    until(lambda: worker.logs().count("skipped, key") >= 2)
    assert len(site.seen("start")) == 1
    assert "ERROR" not in worker.logs()


def scheduler_of(site, cls=Scheduler):
    service = Service(site.app, scheduler_cls=cls)
    beat_init.send(sender=service)
    return service.scheduler


def tick(scheduler, **changes):
    entry = {"name": "tick", "task": "work", "schedule": 600, "args": ["k"], **changes}
    scheduler.apply_entry(scheduler.Entry(app=scheduler.app, **entry))


def test_entries_that_differ_share_no_claim(site):
    first, second = scheduler_of(site), scheduler_of(site)
    tick(first)
    tick(second)
    assert queued(site) == 1
    differences = [
        {"name": "other"},
        {"task": "class_based"},
        {"args": ["other"]},
        {"kwargs": {"tag": 1}},
        {"options": {"queue": site.conf["task_default_queue"]}},
        {"options": {"headers": {"tenant": "acme"}}},
        {"options": {"headers": {"tenant": "globex"}}},
        {"schedule": 601},
        {"task": "plain"},
    ]
    for difference in differences:
        tick(second, **difference)
    tick(first, task="plain")
    assert queued(site) == 2 + len(differences)


def test_headers_that_are_no_context_do_not_tell_entries_apart(site):
    site.configure(dlock_ignore_headers=["host"])
    tick(scheduler_of(site))
    headers = {"periodic_task_name": "tick", "sentry-monitor-check-in-id": "1", "host": "b"}
    tick(scheduler_of(site), options={"headers": headers | {"celery_beat_task": True}})
    assert queued(site) == 1


def test_a_beat_does_not_take_over_halfway_through_its_tenants(site):
    class ForEachTenant(Scheduler):
        def apply_entry(self, entry, producer=None):
            super().apply_entry(entry, producer)
            until(lambda: not any(view.claims for _, view in site.store.scan()))
            super().apply_entry(entry, producer)

    first, second = scheduler_of(site), scheduler_of(site, ForEachTenant)
    tick(first, schedule=2)
    tick(second, schedule=2)
    assert queued(site) == 1
    tick(first, schedule=2)
    assert queued(site) == 2


def test_a_beat_is_not_stopped_by_its_own_claim(site):
    lone = scheduler_of(site)
    tick(lone)
    tick(lone)
    assert queued(site) == 2


def test_a_late_beat_claims_the_instant_that_it_missed(site):
    site.configure(timezone="Asia/Kolkata")
    first, second = scheduler_of(site), scheduler_of(site)
    monday = datetime(2027, 1, 4, 9, 30, tzinfo=timezone(timedelta(hours=5.5)))
    for scheduler, days, total in (first, 0, 1), (second, 2.7, 1), (second, 7, 2):
        now = monday + timedelta(days=days)
        tick(scheduler, schedule=crontab(30, 9, "mon", nowfun=lambda now=now: now, app=site.app))
        assert queued(site) == total


def test_a_beat_that_died_while_sending_costs_one_period(site):
    site.configure(dlock_lease=600)
    survivor, doomed = scheduler_of(site), scheduler_of(site)
    with mock.patch.object(site.store, "release"):
        tick(doomed, schedule=0.5)
    until(lambda: tick(survivor, schedule=0.5) or queued(site) == 2)


def test_a_schedule_that_cannot_tell_its_period_is_sent(site):
    tick(scheduler_of(site), schedule=BaseSchedule(app=site.app))
    assert queued(site) == 1


class Surprising(schedules.schedule):
    def remaining_estimate(self, last_run_at):
        raise KeyError("hunter2")


def test_any_surprise_in_claiming_a_tick_means_sending_it(site, caplog):
    scheduler = scheduler_of(site)
    tick(scheduler, schedule=Surprising(600, app=site.app))
    for method in "acquire", "release":
        with mock.patch.object(site.store, method, side_effect=KeyError("hunter2")):
            tick(scheduler, name=method)
    assert queued(site) == 3
    assert "KeyError in remaining_estimate" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_tick_that_another_beat_has_sent_has_a_result_that_says_so(site):
    entry = Scheduler.Entry("tick", "work", schedule=600, args=["k"], app=site.app)
    first, second = (scheduler_of(site).apply_async(entry) for _ in range(2))
    assert first.id != second.id
    assert (second.state, type(second.result)) == ("REVOKED", TaskSkipped)


ONE_OFF = """
from harness.app import app
from redbeat import RedBeatSchedulerEntry
from redbeat.schedules import rrule

once, before = rrule("DAILY", count=1), app.now().replace(year=2000)
RedBeatSchedulerEntry("tick", "work", once, args=["k"], last_run_at=before, app=app).save()
"""


def test_redbeat_sends_the_only_tick_of_a_rule_once(site):
    (site.folder / "one_off.py").write_text(ONE_OFF)
    site.configure(imports=["one_off"], beat_max_loop_interval=0.1, redbeat_lock_timeout=600)
    beat = site.celery("beat", "-l", "DEBUG", "-S", "redbeat.RedBeatScheduler")
    until(lambda: beat.logs().count("Selecting tasks") >= 5, 90)
    assert queued(site) == 1
    assert "WARNING" not in beat.logs()


def test_a_failed_publish_frees_the_tick(site):
    with Proxy(site.broker.port) as link:
        site.configure(broker_url=link.route(site.broker.url), task_publish_retry=False)
        site.configure(broker_transport_options={"max_retries": 0})
        link.cut()
        tick(scheduler_of(site))
        link.heal()
        tick(scheduler_of(site))
    assert queued(site) == 1


@on_both_stores
def test_when_the_store_is_down_beat_sends(site, proxy):
    site.configure(dlock_url=proxy.url)
    proxy.cut()
    tick(scheduler_of(site))
    assert queued(site) == 1
