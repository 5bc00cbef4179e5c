"""A Django project with a schema for each tenant, traced by Sentry and OpenTelemetry."""
