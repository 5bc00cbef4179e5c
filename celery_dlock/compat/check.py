"""Finds out when a worker starts, and not under load, that a name which we need has gone."""

import sys
from importlib import metadata
from pkgutil import resolve_name

from celery_dlock.errors import ConfigurationError


def check_private_names() -> None:
    """Modules here list their `NEEDS`. Each is a module or a class, and then names in it."""
    ours = [m for name, m in sys.modules.copy().items() if name.startswith(f"{__package__}.")]
    for owner, *names in (need.split() for module in ours for need in getattr(module, "NEEDS", ())):
        if missing := [name for name in names if not _has(owner, name)]:
            library = owner.replace(":", ".").partition(".")[0]
            raise ConfigurationError(
                f"celery-dlock cannot work with {library} {metadata.version(library)}, which has "
                f"no {missing[0]} in {owner}. Upgrade celery-dlock, or use an earlier {library}."
            )


def _has(owner_name: str, name: str) -> bool:
    try:
        owner = resolve_name(owner_name)
    except (ImportError, AttributeError):
        return False
    # An instance's attribute is not on its class, but the methods that use it name it.
    methods = (member for base in getattr(owner, "__mro__", ()) for member in vars(base).values())
    codes = (getattr(method, "__code__", None) for method in methods)
    return hasattr(owner, name) or any(code and name in code.co_names for code in codes)
