"""The real memory store, behind a network that fails, on a server that can forget."""

from celery_dlock.errors import StoreUnavailable
from celery_dlock.stores.base import AcquireRequest, Granted, Store
from celery_dlock.stores.memory import MemoryStore

PAUSE = 1.0
NO_LIMIT = 1000


class Server:
    def __init__(self, world):
        self._world = world
        self.memory = MemoryStore(world.settings.lease)
        self.forgot_at = []
        self.closed_until = 0.0
        self.present = {}

    def forget(self):
        """Everything goes. For a moment nothing is granted, and holders may put holds back."""
        self.memory.close()
        self.memory = MemoryStore(self.memory.lease)
        self.forgot_at.append(self._world.now)
        self.closed_until = self._world.now + PAUSE

    def leftovers(self):
        return [key for key, snapshot in self.memory.scan() if snapshot.holders or snapshot.queue]


class Client(Store):
    """One process's connection."""

    address = "simulated://"

    def __init__(self, world):
        self._world, self._server = world, world.server
        self.lease = world.settings.lease
        self.troubles = []
        """The spans of time in which the store was out of reach, or slow."""
        self._down_until = 0.0
        self._epoch = len(self._server.forgot_at)
        self._granted = {}
        """By owner: the request, and the epoch in which the store last had the hold."""

    def was_troubled(self, seconds=0.0):
        self.troubles.append((self._world.now, self._world.now + seconds))

    def cut_off(self, seconds):
        self.was_troubled(seconds)
        self._down_until = max(self._down_until, self._world.now + seconds)

    def _travel(self, loss, risk=1):
        if not self._world.faults.travel(risk):
            self._world.faults.report(loss)
            self.was_troubled()
            raise StoreUnavailable(loss)
        self._check()

    def _check(self):
        if self._world.now < self._down_until:
            raise StoreUnavailable("down")

    def _send(self, risk=1):
        self._travel("lost request", risk)
        return self._server.memory

    def _reply(self, answer, text, *values):
        self._world.note("  store: " + text, *values)
        epoch = len(self._server.forgot_at)
        self._travel("lost reply")
        self._epoch = epoch
        return answer

    def acquire(self, request):
        memory, server = self._send(), self._server
        while self._world.now < server.closed_until:
            self._world.sleep(server.closed_until - self._world.now)
            memory = self._send()
        answer = memory.acquire(request)
        if isinstance(answer, Granted):
            self._granted[request.owner] = (request, len(server.forgot_at))
            self._world.observer.on_grant(request.owner)
        text = "acquire {0.key} as {0.owner}: {1.__name__}"
        return self._reply(answer, text, request, type(answer))

    def renew(self, holds):
        memory, epoch = self._send(risk=4), len(self._server.forgot_at)
        for key, owner in holds:
            request, seen_in = self._granted.get(owner, (None, epoch))
            if seen_in < epoch and self._world.now < self._server.closed_until:
                memory.acquire(AcquireRequest(key, owner, NO_LIMIT, request.label))
                self._granted[owner] = (request, epoch)
        answers = memory.renew(holds)
        return self._reply(answers, "renew {}", answers)

    def needs_renewal(self, holds):
        self._check()
        epoch = len(self._server.forgot_at)
        return any(self._granted[owner][1] < epoch for _, owner in holds)

    def release(self, key, owner, claims=()):
        self._send().release(key, owner, claims)
        self._granted.pop(owner, None)
        self._world.observer.on_release(owner)
        self._reply(None, "release {} as {} {}", key, owner, Claims(claims))

    def relabel(self, key, owner, label):
        self._reply(self._send().relabel(key, owner, label), "relabel {} as {}", key, owner)

    def ticket(self, key=""):
        return self._reply(self._send().ticket(key), "ticket for {}", key)

    def enqueue(self, entry):
        delay = self._send().enqueue(entry)
        return self._reply(delay, "enqueue {0.key} {0.rank}: wait {1:.2f}", entry, delay)

    def dequeue(self, key, rank):
        self._reply(self._send().dequeue(key, rank), "dequeue {} {}", key, rank)

    def listen(self, inbox, timeout):
        self._check()
        ranks = self._server.memory.listen(inbox, timeout)
        return self._reply(ranks, "turn of {}", ranks) if ranks else ranks

    def write(self, key, claims, provided=None):
        is_written = self._send().write(key, claims, provided)
        return self._reply(is_written, "write {} {}: {}", key, Claims(claims), is_written)

    def read(self, key, names=()):
        snapshot = self._send().read(key, names)
        return self._reply(snapshot, "read {} {}", key, Claims(snapshot.claims.values()))

    def epoch(self, key):
        return str(self._epoch)

    def show_presence(self, name):
        self._server.present[name] = self._world.process

    def is_present(self, name):
        return name in self._server.present and self._server.present[name].is_alive

    def _unused(self, *args):
        raise NotImplementedError

    scan = sweep = weaknesses = close = _unused


class Claims:
    """In a trace, + is a claim and - is a removal."""

    def __init__(self, claims):
        self._claims = claims

    def __str__(self):
        return f"[{' '.join(('+' if c.ttl else '-') + c.name[:12] for c in self._claims)}]"
