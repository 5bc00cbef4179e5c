"""Locked tasks that run in Flask's application context. See docs/how-to/use-with-flask.md."""

import os
from typing import Any

from celery import Celery, Task
from flask import Flask, current_app

from celery_dlock import LockedTask

flask_app = Flask(__name__)
flask_app.config["CURRENCY"] = "EUR"


class FlaskTask(Task):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with flask_app.app_context():
            return self.run(*args, **kwargs)


url = os.environ.get("REDIS_URL", "redis://localhost:6379/0")
app = Celery("flask_app", broker=url, backend=url, task_cls=FlaskTask)
app.set_default()


@app.task(base=LockedTask, bind=True, on_contention="wait", lock_key="report:{month}")
def build_report(self: LockedTask, month: str) -> str:
    return f"built in {current_app.config['CURRENCY']} while holding {self.lock.key}"


@flask_app.post("/reports/<month>")
def order_report(month: str) -> dict[str, str]:
    return {"id": build_report.delay(month).id}


@flask_app.get("/results/<task_id>")
def show_result(task_id: str) -> dict[str, str]:
    result = app.AsyncResult(task_id)
    return {"state": result.state, "result": str(result.result)}
