from datetime import timedelta

from tenant_schemas_celery.scheduler import TenantAwareScheduler

from tenants.celery import observer


class Overdue(TenantAwareScheduler):
    """Each entry is due as soon as the beat starts."""

    def setup_schedule(self):
        self.merge_inplace(self.app.conf.beat_schedule)
        for entry in self.schedule.values():
            entry.last_run_at -= timedelta(days=1)

    def apply_entry(self, entry, producer=None):
        super().apply_entry(entry, producer)
        observer.note("tick")
