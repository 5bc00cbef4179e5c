"""One module for each feature. Every module here is imported, so none has to be registered.

A feature subclasses `Feature` from `execution/feature.py`. `min_hold.py` is a short model.
"""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
