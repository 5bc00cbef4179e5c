"""Servers, workers, and a process for each contender, so that rounds can be interleaved."""

import itertools
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.contenders import Setup, environment
from harness.processes import Process, until
from harness.servers import Redis, ZooKeeper

ROOT = Path(__file__).parents[1]


@dataclass
class Result:
    """One measure. `ours` over the best of `peers` is held against `goal`."""

    title: str
    unit: str
    values: dict[str, float]
    ours: str = ""
    peers: Sequence[str] = ()
    goal: float | None = None
    higher_is_better: bool = False
    chart: str = ""

    @property
    def best_peer(self) -> str:
        return (max if self.higher_is_better else min)(self.peers, key=self.values.__getitem__)

    @property
    def ratio(self) -> float:
        return self.values[self.ours] / self.values[self.best_peer]


@dataclass
class Rig:
    folder: Path
    redis: Redis
    zookeeper: ZooKeeper
    rounds: int
    _queues: Iterator[int] = field(default_factory=itertools.count)

    def setup(self, contender: str, **fields: Any) -> Setup:
        if contender == "kazoo" or contender.endswith(" on ZooKeeper"):
            fields["store_url"] = self.zookeeper.url
        name = contender.removesuffix(" on ZooKeeper")
        return replace(Setup(name, self.redis.url, queue=f"q{next(self._queues)}"), **fields)

    def compare(
        self,
        measure: Callable[..., Any],
        contenders: Sequence[str],
        *args: Any,
        rounds: int = 0,
        slots: int = 0,
        **fields: Any,
    ) -> dict[str, Any]:
        """The median of `measure(setup, *args)` for each. With `slots`, each has a worker."""
        setups = {name: self.setup(name, **fields) for name in contenders}
        samples: dict[str, list[Any]] = {name: [] for name in contenders}
        with ExitStack() as stack:
            spawn = multiprocessing.get_context("spawn")
            pools = {n: stack.enter_context(spawn.Pool(1, _enter, [self.folder])) for n in setups}
            for setup in setups.values() if slots else ():
                stack.enter_context(self.worker(setup, slots))
            for number in range((rounds or self.rounds) + 1):
                print(f"\r  {measure.__name__}: round {number}", end="\033[K", file=sys.stderr)
                turn = number % len(contenders)
                for name in [*contenders[turn:], *contenders[:turn]]:
                    samples[name].append(pools[name].apply(measure, (setups[name], *args)))
        print("\r", end="\033[K", file=sys.stderr)
        self.redis.client.flushall()
        # The first round warms up.
        return {name: _median(taken[1:]) for name, taken in samples.items()}

    @contextmanager
    def worker(self, setup: Setup, slots: int) -> Iterator[Process]:
        command = [sys.executable, "-m", "celery", "-A", "benchmarks.contenders:app", "worker"]
        command += ["-P", setup.pool, "-c", str(slots), "-n", setup.queue, "--without-mingle"]
        command += ["--without-gossip", "--without-heartbeat"]
        env = {"PYTHONPATH": ROOT, "TMPDIR": self.folder, **environment(setup)}
        with Process(setup.queue, command, self.folder, env) as process:
            until(lambda: "[queues]" in process.logs(), what="the worker's banner")
            yield process


def _enter(folder: Path) -> None:
    """A contender's process is killed, so what it leaves must be in the rig's folder."""
    os.chdir(folder)
    tempfile.tempdir = str(folder)


def _median(samples: list[Any]) -> Any:
    if isinstance(samples[0], tuple):
        return tuple(map(median, zip(*samples, strict=True)))
    return median(samples)
