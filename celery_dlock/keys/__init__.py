"""From a call to its key. Old and new workers must agree on this: see docs/formats.md."""

from celery_dlock.keys.derive import Headers, Keys, checked_key
from celery_dlock.keys.forms import Unstable, canonical, digest

__all__ = ["Headers", "Keys", "Unstable", "canonical", "checked_key", "digest"]
