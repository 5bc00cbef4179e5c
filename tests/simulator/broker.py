"""One queue, as on RabbitMQ or, with a visibility timeout, as on Redis."""

from collections import deque
from typing import NamedTuple

from kombu.exceptions import OperationalError

LATENCY = 0.002


class Message(NamedTuple):
    task: object
    args: tuple
    headers: dict
    due: float = 0
    redelivered: bool = False

    @property
    def call(self):
        """What its copies share. A retry counts as a call of its own."""
        return self.headers["id"], self.headers["retries"]

    def __str__(self):
        return "{}.{}".format(*self.call)


class Connection:
    is_open = True
    prefetch = 0

    def __init__(self, worker):
        self.worker = worker
        self.unacknowledged = 0
        self.last_delivery = 0.0


class Delivery:
    is_acknowledged = False
    """The acknowledgement has reached the broker."""

    def __init__(self, message, connection):
        self.message, self.connection = message, connection


class Broker:
    def __init__(self, world, has_visibility_timeout):
        self._world = world
        self.visibility_timeout = has_visibility_timeout and world.settings.visibility_timeout
        self.ready = deque()
        self.unacknowledged = {}
        self.connections = []

    def publish(self, message):
        world = self._world
        is_republished = "tries" in message.headers["dlock"]
        has_arrived = world.faults.travel(risk=10 if is_republished else 2)
        if not has_arrived or (is_republished and world.faults.refuses_republish()):
            world.faults.report("failed republish" if is_republished else "failed publish", message)
            raise OperationalError
        world.note("publish {0} of {0.task.name}{0.args} {0.headers}", message)
        world.observer.on_publish(message)
        self.ready.append(message)
        self.deliver()
        if not world.faults.travel(risk=2):
            world.faults.report("lost confirm", message)
            raise OperationalError

    def connect(self, worker):
        self.connections.append(Connection(worker))
        return self.connections[-1]

    def close(self, connection):
        if connection.is_open:
            connection.is_open = False
            self.connections.remove(connection)
            if not self.visibility_timeout:
                for delivery in reversed(list(self.unacknowledged)):
                    if delivery.connection is connection:
                        self.restore(delivery)

    def deliver(self):
        world = self._world
        while self.ready and (
            free := [c for c in self.connections if c.unacknowledged < c.prefetch]
        ):
            connection = world.random.choice(free)
            delivery = Delivery(self.ready.popleft(), connection)
            connection.unacknowledged += 1
            connection.last_delivery = world.now
            self.unacknowledged[delivery] = None
            world.call_later(LATENCY, connection.worker, connection.worker.receive, delivery)
            if self.visibility_timeout:
                world.call_later(self.visibility_timeout, world.outside, self.restore, delivery)

    def acknowledge(self, delivery, requeue=False):
        self._world.call_later(LATENCY, self._world.outside, self._settle, delivery, requeue)

    def _settle(self, delivery, requeue):
        if delivery.connection.is_open:
            delivery.is_acknowledged = True
            delivery.connection.unacknowledged -= 1
            if requeue:
                self.restore(delivery)
            self.unacknowledged.pop(delivery, None)
            self.deliver()

    def restore(self, delivery):
        """Queue it again, unless that is done. Its worker may still have it, and is not told."""
        if delivery in self.unacknowledged:
            del self.unacknowledged[delivery]
            is_copy = delivery.connection.is_open and not delivery.is_acknowledged
            self._world.faults.report("copy" if is_copy else "redelivery", delivery.message)
            self.ready.appendleft(delivery.message._replace(redelivered=True))
            self.deliver()
