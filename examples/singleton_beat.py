"""A periodic job that runs once a tick, however many beats and workers there are.

See docs/how-to/run-a-periodic-job-once.md.
"""

import os
import time

from celery import Celery
from celery.utils.log import get_task_logger

from celery_dlock import LockedTask

app = Celery("singleton_beat", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))
logger = get_task_logger(__name__)

app.conf.beat_schedule = {
    "refresh": {"task": "singleton_beat.refresh_prices", "schedule": 2},
}


@app.task(base=LockedTask)
def refresh_prices() -> None:
    logger.info("Refreshing the prices.")
    time.sleep(0.5)
