"""A process that uses the library, as a web server does."""

from celery_dlock.config.runtime import Runtime
from celery_dlock.features import revocation
from celery_dlock.leases.manager import LeaseManager
from simulator import tasks
from simulator.broker import Message
from simulator.scheduler import Process
from simulator.store import Client


class Sender(Process):
    sends_left = 0

    def __init__(self, world, name):
        super().__init__(name)
        self.world = world
        self.store = Client(world)
        self.runtime = Runtime(world.settings, LeaseManager(self.store))
        self.revokes = revocation._Background()

    def crash(self):
        self.is_alive = False

    def send(self, task, args, tenant, countdown, revoke_after):
        world = self.world
        task_id = tasks.send(world, task, args, tenant, countdown)
        if task_id and revoke_after is not None:
            world.sleep(revoke_after)
            world.observer.on_revoke_sent(task_id)
            revocation._on_revoke_sent(tasks.app, [task_id])
            for worker in world.workers:
                world.call_later(world.random.random() * 0.01, worker, worker.revoke, task_id)
        self.sends_left -= 1

    def send_unrelated(self, task_id):
        message = Message(tasks.UNRELATED, (), {"id": task_id, "retries": 0})
        self.world.note("publish {}", message)
        self.world.broker.ready.append(message)
        self.world.broker.deliver()
