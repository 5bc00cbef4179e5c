"""What tests of crashes and lost leases do to a site, and how they see the outcome."""

import psutil

# No lapse can explain what happens within a test's deadline.
LONG_LEASE = 60


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def remove_hold(site, key="k"):
    (holder,) = site.store.read(key).holders
    site.store.release(key, holder.owner)
