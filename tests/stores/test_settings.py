"""Settings that only a server can show to be right."""

from contextlib import closing

import pytest
from celery import Celery

from celery_dlock.config.settings import read_settings


def settings_of(**conf):
    app = Celery(set_as_current=False)
    app.conf.update(conf)
    return read_settings(app)


@pytest.mark.parametrize("option", ["ssl_ca_certs", "ssl_ca_data"])
def test_a_certificate_that_is_unset_does_not_turn_tls_on(redis_server, option):
    settings = settings_of(dlock_url=redis_server.url, dlock_options={option: None})
    with closing(settings.open_store()) as store:
        assert store.ticket()
