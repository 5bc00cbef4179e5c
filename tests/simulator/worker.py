"""Celery's consumer and a pool of threads, around the real admission."""

from collections import deque
from types import SimpleNamespace

from greenlet import getcurrent

from celery_dlock.execution.decision import Decision
from celery_dlock.features import revocation
from celery_dlock.features.unique.receipts import Receipts
from simulator import tasks
from simulator.driver import Driver
from simulator.sender import Sender


class Request:
    acknowledged = False
    time_start = None

    def __init__(self, worker, delivery):
        self.worker, self.delivery, self.message = worker, delivery, delivery.message
        self.task, self.args, headers, _, redelivered = self.message
        self.id, self.type, self.kwargs = headers["id"], self.task.name, {}
        self.delivery_info = {"redelivered": redelivered}
        self.request_dict = {**headers, "delivery_info": self.delivery_info}
        self._payload = (self.args, self.kwargs, {})

    def acknowledge(self, requeue=False):
        if not self.acknowledged:
            self.acknowledged = True
            self.worker.world.broker.acknowledge(self.delivery, requeue)

    def revoked(self):
        if self.id not in self.worker.revoked:
            return False
        if not self.acknowledged:
            self.worker.world.observer.on_revoked(self.message)
            self.acknowledge()
            revocation._on_discarded(self.task, self)
        return True


class Worker(Sender):
    def __init__(self, world, name):
        super().__init__(world, name)
        draw = world.random
        self._slots = self.free_slots = draw.randint(1, 3)
        self._prefetch = self.free_slots * draw.choice((1, 1, 4))
        self._flushes_pool = draw.random() < 0.5
        """Prefork empties its queue when the connection drops, and the other pools do not."""
        self._pool_queue = deque()
        self.revoked = set()
        self.driver = Driver(self)
        self.on_start = self.driver.on_start
        self.connect()

    @property
    def is_busy(self):
        return bool(self.free_slots < self._slots or self._scheduled or self.driver.admission.calls)

    def connect(self):
        self.world.note("{} connects", self)
        self.connection = connection = self.world.broker.connect(self)
        self._scheduled = 0
        self._receipts = Receipts(self.store)
        if any(task.unique for task in self.world.tasks):
            self.world.call_later(0, self, self._receipts.job.start)

        def set_prefetch(prefetch_count):
            connection.prefetch = prefetch_count
            self.world.broker.deliver()

        self.qos = SimpleNamespace(callback=set_prefetch, prev=None)
        self.driver.connect()
        self.apply_qos()

    def apply_qos(self):
        if self.connection.is_open:
            self.qos.callback(prefetch_count=self._prefetch + self._scheduled)

    def disconnect(self):
        if self.connection.is_open:
            self.world.broker.close(self.connection)
            self._receipts.job.stop()
            self.driver.admission.on_disconnect()
            if self._flushes_pool:
                self._pool_queue.clear()
            self.world.call_later(self.world.random.random() * 0.5, self, self.connect)

    def crash(self):
        super().crash()
        world = self.world
        world.broker.close(self.connection)
        world.observer.on_crash(self)
        world.call_later(world.random.random(), world.outside, world.replace_worker, self)

    def revoke(self, task_id):
        revocation._on_revoke(tasks.app, [task_id])
        self.revoked.add(task_id)

    def receive(self, delivery):
        if not delivery.connection.is_open:
            return
        request = Request(self, delivery)
        if request.task is tasks.UNRELATED:
            self.to_pool(request)
        elif not request.revoked():
            self._receipts.receive(request)
            if request.message.due:
                self._scheduled += 1
                self.apply_qos()
                delay = max(request.message.due - self.world.now, 0)
                self.world.call_later(delay, self, self._on_due, request)
            else:
                self.driver.on_request(request)

    def _on_due(self, request):
        if request.delivery.connection.is_open:
            self._scheduled -= 1
            self.apply_qos()
            self.driver.on_request(request)
        elif not self.connection.is_open:
            self.driver.on_request(request)

    def to_pool(self, request, then=None):
        if not request.revoked():
            self._pool_queue.append((request, then))
            self._fill_slots()

    def _fill_slots(self):
        while self.free_slots and self._pool_queue:
            self.free_slots -= 1
            delay = self.world.random.random() * 0.001
            self.world.spawn(self, self._use_slot, *self._pool_queue.popleft(), delay=delay)

    def _use_slot(self, request, then):
        if request.task is tasks.UNRELATED:
            self.world.note("run {}", request.message)
            request.acknowledge()
            self.world.sleep(self.world.random.random() * self.world.longest_body / 2)
        else:
            getcurrent().slot = SimpleNamespace(message=request.message, trips=0)
            self.trace(request, then)
        self.free_slots += 1
        self._fill_slots()

    def trace(self, request, then):
        """`then` gets the decision, if the call comes back without having started."""
        getcurrent().delivery = request.delivery
        self.world.observer.on_attempt(request.message)
        call = (request.id, request.args, request.kwargs, dict(request.request_dict))
        outcome = request.task.__trace__(*call).retstr
        if isinstance(outcome, Decision):
            then(outcome)
        else:
            request.acknowledge(requeue=outcome == "requeue")
