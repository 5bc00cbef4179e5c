"""Finds out when a worker starts, and not under load, that a name which we need has gone."""

import sys
from importlib import import_module, metadata

from celery_dlock.errors import ConfigurationError


def check_private_names() -> None:
    """Each module here lists its `NEEDS`, as "module:name" or "module:Class.name"."""
    ours = [
        module for name, module in sys.modules.copy().items() if name.startswith(f"{__package__}.")
    ]
    for need in (need for module in ours for need in getattr(module, "NEEDS", ())):
        if not _exists(need):
            library = need.partition(":")[0].partition(".")[0]
            raise ConfigurationError(
                f"celery-dlock cannot work with {library} {metadata.version(library)}, which has "
                f"no {need.replace(':', '.')}. Upgrade celery-dlock, or go back to an earlier "
                f"{library}."
            )


def _exists(need: str) -> bool:
    module, _, path = need.partition(":")
    class_name, _, name = path.rpartition(".")
    try:
        owner = getattr(import_module(module), class_name) if class_name else import_module(module)
    except (ImportError, AttributeError):
        return False
    # An instance's attribute is not on its class, but the methods that use it name it.
    methods = (member for base in getattr(owner, "__mro__", ()) for member in vars(base).values())
    codes = (getattr(method, "__code__", None) for method in methods)
    return hasattr(owner, name) or any(code and name in code.co_names for code in codes)
