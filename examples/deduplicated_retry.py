"""A delivery that is retried until it works, while duplicates of it are turned away.

See docs/how-to/retry-without-duplicates.md.
"""

import os
import time

from celery import Celery

from celery_dlock import LockedTask, TaskSkipped

url = os.environ.get("REDIS_URL", "redis://localhost:6379/0")
app = Celery("deduplicated_retry", broker=url, backend=url)
DELAY = float(os.environ.get("RETRY_DELAY", 5))


@app.task(base=LockedTask, bind=True, autoretry_for=(ConnectionError,), default_retry_delay=DELAY)
def deliver(self: LockedTask, invoice_id: int) -> str:
    if self.request.retries == 0:
        raise ConnectionError("The customer's server is down.")
    return f"invoice {invoice_id} delivered on attempt {self.request.retries + 1}"


def main() -> None:
    first = deliver.delay(7)
    while first.state == "PENDING":
        time.sleep(0.02)
    print("first call:", first.state, flush=True)
    try:
        print("duplicate:", deliver.delay(7).get())
    except TaskSkipped as skipped:
        print("duplicate:", skipped, flush=True)
    print("first call:", first.get())


if __name__ == "__main__":
    main()
