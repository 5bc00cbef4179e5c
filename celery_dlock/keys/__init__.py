"""From a call to its key. Old and new workers must agree on this: see docs/formats.md."""

from celery_dlock.keys.derive import Keys, checked_key
from celery_dlock.keys.forms import Unstable, canonical, digest
from celery_dlock.keys.lock_key import Headers

__all__ = ["Headers", "Keys", "Unstable", "canonical", "checked_key", "digest"]
