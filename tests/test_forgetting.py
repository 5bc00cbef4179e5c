"""A store that has lost its past."""

import pytest

from celery_dlock import LockLost


def test_after_an_empty_restart_tokens_still_rise_and_holders_know(site, store_server):
    site.worker()
    holder = site.hold()
    store_server.restart()
    with pytest.raises(LockLost):
        holder.get(30)
    assert site.send().get(30) > site.started(holder).token
