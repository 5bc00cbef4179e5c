"""Draws one schedule from a seed, and runs it until everything has ended."""

import gc
import traceback
from collections import Counter

from celery_dlock.config.settings import Settings
from simulator import standins
from simulator.broker import Broker
from simulator.faults import Faults
from simulator.observer import STUCK, Observer
from simulator.scheduler import Scheduler
from simulator.sender import Sender
from simulator.store import Server
from simulator.tasks import locked_task
from simulator.worker import Worker

LOOK_EVERY = 0.25
FAULTS_STOP_AFTER = 6
ALL_ENDS_WITHIN = 90


class World(Scheduler):
    tasks = ()

    def play(self):
        draw = self.random
        has_visibility_timeout = draw.random() < 0.4
        self.settings = Settings(
            lease=draw.choice((2, 2, 3)),
            requeue_after=draw.choice((0.5, 1.5, 240)),
            max_waiting=draw.choice((1, 100, 100)),
            visibility_timeout=3 if has_visibility_timeout else 3600,
        )
        self.limit = draw.choice((1, 1, 1, 2))
        self.longest_body = draw.choice((0.05, 0.5, 0.5, 1.5, 4))
        self.successors_left = draw.randint(0, 2)
        self.tasks = [self._draw_task() for _ in range(draw.choice((1, 1, 2)))]
        self.note("{}", self.settings)
        self.observer, self.faults, self.server = Observer(self), Faults(self), Server(self)
        self.broker = Broker(self, has_visibility_timeout)
        self.workers = [Worker(self, f"worker{n}") for n in range(draw.randint(2, 3))]
        self.senders = [Sender(self, f"sender{n}") for n in range(2)]
        self._draw_sends()
        self.call_later(FAULTS_STOP_AFTER, self.outside, self.faults.stop)
        self.call_later(LOOK_EVERY, self.outside, self._look, self.now + ALL_ENDS_WITHIN)
        self.run()

    def replace_worker(self, dead):
        self.workers[self.workers.index(dead)] = Worker(self, f"{dead}'")

    def _draw_task(self):
        choice = self.random.choice
        policy = choice(("skip", "retry", "wait", "wait", "skip"))
        options = {
            "on_contention": policy,
            "lock_limit": self.limit,
            "unique": choice((False, False, True, "key")),
            "lock_min_hold": choice((0, 0, 0, 0.4)) if self.limit == 1 else 0,
            "lock_wait_timeout": choice((None, 0.3)) if policy != "skip" else None,
            "acks_late": choice((False, True)),
        }
        task = locked_task(**options)
        self.note("{.name} has {}", task, options)
        return task

    def _draw_sends(self):
        draw = self.random
        choice = draw.choice
        keys, tenants = choice(("a", "a", "aab")), choice(((None,), (None,), ("x", "y", None)))
        delayed = choice((0, 0.1, 0.6))
        span = choice((0.02, 0.3, 1))
        for _ in range(draw.randint(3, 8)):
            sender, args = choice(self.senders), (choice(keys), choice((0, 0, 1)))
            countdown = draw.random() if draw.random() < delayed else None
            revoke_after = draw.random() * 0.3 if draw.random() < 0.05 else None
            call = (choice(self.tasks), args, choice(tenants), countdown, revoke_after)
            sender.sends_left += 1
            self.spawn(sender, sender.send, *call, delay=draw.random() * span)
        for n in range(draw.randint(1, 2)):
            send = (self.senders[0].send_unrelated, f"unrelated{n}")
            self.call_later((0.5 + draw.random()) * span, self.outside, *send)

    def _look(self, deadline):
        self.observer.check_unrelated_tasks()
        if not (unfinished := self._unfinished()):
            self.observer.check_nothing_is_lost()
            self.stop()
        elif self.now > deadline:
            self.fail(STUCK, unfinished)
        self.call_later(LOOK_EVERY, self.outside, self._look, deadline)

    def _unfinished(self):
        if self.broker.ready or self.broker.unacknowledged:
            return "the broker still has messages"
        if any(sender.sends_left and sender.is_alive for sender in self.senders):
            return "a send has not returned"
        for worker in self.workers:
            if worker.is_alive and worker.is_busy:
                return f"{worker} still has calls"
        if keys := self.server.leftovers():
            return f"the store still has holds or entries for {keys}"
        return None


def run_schedule(seed):
    """The world as it was at the end, with its `failure`, what it `reached`, and its `lines()`."""
    world = World(seed)
    with standins.installed(world):
        try:
            world.play()
        except Exception:
            world.fail("no error", traceback.format_exc())
        finally:
            world.close()
    return world


def run_schedules(seeds):
    """How often each thing was reached, and the failures by seed."""
    reached, failures = Counter(schedules=len(seeds)), {}
    for seed in seeds:
        world = run_schedule(seed)
        reached.update(world.reached)
        if world.failure:
            failures[seed] = world.failure
    return reached, failures


def collect_less_often():
    """For a process that only runs schedules, which would spend a tenth of its time on it."""
    gc.freeze()
    gc.set_threshold(20_000)


def report(seed, world):
    if not world.failure:
        return "\n".join([*world.lines(), "", f"Seed {seed} keeps all promises."])
    promise, text = world.failure
    repeat = f'Repeat it with: make simulate ARGS="--seed {seed} --schedules 1"'
    return "\n".join([*world.lines(), "", f"Seed {seed} breaks '{promise}': {text}", repeat])
