"""Stands for the web process: it sends calls and reads results in a tenant's name."""

import sys
from xmlrpc.server import SimpleXMLRPCServer

import django
from celery import chord
from django.db import connection
from django_tenants.utils import schema_context
from opentelemetry import trace

from tenants.celery import app, collect, failed, report

django.setup()
server = SimpleXMLRPCServer(("127.0.0.1", int(sys.argv[1])), logRequests=False)


@server.register_function
def send(tenant):
    with schema_context(tenant):
        return report.delay(1).id


@server.register_function
def send_chord(tenant):
    with schema_context(tenant):
        return chord([report.s(1)], collect.s().on_error(failed.s())).delay().id


@server.register_function
def apply(tenant):
    with schema_context(tenant):
        return report.apply([1]).get()


@server.register_function
def outcome(tenant, task_id):
    with schema_context(tenant):
        result = app.AsyncResult(task_id)
        return result.state, str(result.result)


@server.register_function
def backend_pid():
    return connection.connection.info.backend_pid


@server.register_function
def is_in_a_span():
    return trace.get_current_span().get_span_context().is_valid


server.serve_forever()
