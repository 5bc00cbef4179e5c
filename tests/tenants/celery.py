"""The app that the project's workers, beats and web process share."""

import json
import os

import sentry_sdk
from django.db import connection
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport
from tenant_schemas_celery.app import CeleryApp

from celery_dlock import LockedTask
from harness.observer import Observer
from harness.processes import until

observer = Observer(os.environ["SITE"])


class Nowhere(Transport):
    def capture_envelope(self, envelope):
        pass


class ObservedSpans(SpanProcessor):
    def on_start(self, span, parent_context=None):
        observer.note("span_start", name=span.name)

    def on_end(self, span):
        observer.note("span_end", name=span.name)


sentry_sdk.init(
    transport=Nowhere(),
    traces_sample_rate=1,
    integrations=[CeleryIntegration(monitor_beat_tasks=True)],
    auto_enabling_integrations=False,
)
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(ObservedSpans())
CeleryInstrumentor().instrument()

app = CeleryApp("tenants", broker=os.environ["REDIS_URL"], backend="django-db")
app.conf.update(json.loads(os.environ["SETTINGS"]))


@app.task(name="report", base=LockedTask, bind=True)
def report(self, number):
    with connection.cursor() as cursor:
        cursor.execute("SELECT current_schema(), pg_backend_pid()")
        schema, backend = cursor.fetchone()
    headers = [*vars(self.request), *self.request.headers]
    observer.note("start", schema=schema, id=self.request.id, backend=backend, headers=headers)
    until(lambda: observer.is_open("go"), 120)
    observer.note("end", schema=schema)
    return f"report {number} of {schema}"


@app.task(name="collect")
def collect(reports):
    return reports


@app.task(name="failed")
def failed(request, exc, traceback):
    observer.note("errback", schema=connection.schema_name)
