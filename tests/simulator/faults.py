"""Faults strike while a request or a reply is on its way, where they do the most harm."""

from greenlet import getcurrent

KINDS = ("delay", "loss", "crash", "disconnect", "outage", "cut off", "forget")
ALL = (
    *("delay", "lost request", "lost reply", "worker crash", "sender crash", "disconnect"),
    *("outage", "cut off", "forget", "failed publish", "failed republish", "lost confirm"),
    *("redelivery", "copy"),
)
"""What `report` can be told."""


class Faults:
    def __init__(self, world):
        self._world, draw = world, world.random
        # A few kinds at a time, so that each gets to strike more than once.
        self._kinds = draw.sample(KINDS, draw.randint(1, 4))
        self._rate = draw.choice((0.005, 0.02, 0.05))
        self._left = draw.randint(0, 6)
        self._refusal_rate = draw.choice((0, 0, 0.5))
        self._latency = draw.choice((0.001, 0.005, 0.02))

    def stop(self):
        self._left = self._refusal_rate = 0

    def refuses_republish(self):
        return self._world.random.random() < self._refusal_rate

    def aim_at_holder(self, seconds):
        """Chance alone would seldom cut off one of the few bodies that outlast a lease."""
        world = self._world
        if self._left and seconds > world.settings.lease and world.random.random() < 0.25:
            self._left -= 1
            self._cut_off(world, world.process, seconds)

    def report(self, fault, detail=""):
        self._world.reached["fault", fault] += 1
        self._world.note("FAULT {} {}", fault, detail)

    def travel(self, risk=1):
        """Let other threads run while a packet travels. False if it does not arrive."""
        world = self._world
        luck = world.random.random()
        if slot := getcurrent().slot:
            world.observer.on_trip(slot)
        if self._left and luck < self._rate * risk:
            self._left -= 1
            kind = world.random.choice(self._kinds)
            if kind == "loss":
                world.sleep(self._latency)
                return False
            getattr(self, "_" + kind.replace(" ", "_"))(world, world.process)
        world.sleep(luck * luck * self._latency)
        return True

    def _delay(self, world, process):
        # Next to a real visibility timeout, even the slowest reply is quick.
        longest = min(world.settings.lease, world.settings.visibility_timeout / 40)
        seconds = world.random.random() * longest
        self.report("delay", f"of {seconds:.2f} s")
        process.store.was_troubled(seconds)
        world.sleep(seconds)

    def _crash(self, world, process):
        self.report("worker crash" if process in world.workers else "sender crash")
        process.crash()

    def _disconnect(self, world, process):
        worker = process if process in world.workers else world.random.choice(world.workers)
        if worker.connection.is_open:
            self.report("disconnect", worker)
            world.call_later(0, worker, worker.disconnect)

    def _outage(self, world, process):
        seconds = self._duration()
        self.report("outage", f"of {seconds:.2f} s")
        for other in (*world.workers, *world.senders):
            other.store.cut_off(seconds)

    def _cut_off(self, world, process, seconds=0):
        seconds = seconds or self._duration()
        self.report("cut off", f"from the store for {seconds:.2f} s")
        process.store.cut_off(seconds)

    def _forget(self, world, process):
        # Nor do pauses in a row add up to a visibility timeout.
        if not (world.server.forgot_at and world.broker.visibility_timeout):
            self.report("forget")
            world.server.forget()

    def _duration(self):
        return self._world.random.choice((0.02, 0.2, 0.6, 1.3)) * self._world.settings.lease
