"""LockLost can be raised inside Celery's own code."""

from celery import Celery
from celery.app.trace import trace_task

from celery_dlock import LockedTask, LockLost
from celery_dlock.config import runtime
from harness.processes import until


def test_a_lock_that_is_lost_while_a_retry_is_sent_fails_the_call_and_does_not_drop_it():
    app = Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
    app.conf.dlock_lease = 2

    class SlowBroker(LockedTask):
        def apply_async(self, *args, **kwargs):
            runtime.runtime_of(app).leases.store.release(self.lock.key, self.lock.owner)
            until(lambda: self.lock.lost)
            self.lock.check()

    @app.task(base=SlowBroker, bind=True, shared=False)
    def flaky(self):
        raise self.retry()

    try:
        trace_task(app.tasks[flaky.name], "an-id", (), {}, {"id": "an-id"}, app=app)
        result = app.AsyncResult("an-id")
        assert result.state == "FAILURE"
        assert isinstance(result.result, LockLost)
    finally:
        runtime.close(app)
