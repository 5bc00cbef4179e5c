"""The command behind `make soak`. It exits with 1 if a promise was broken or a worker grew."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness.servers import RabbitMQ
from soak.checker import APART, BROKEN
from soak.driver import soak
from soak.faults import STORES

EXAMPLES = 3


def parse_arguments():
    parser = argparse.ArgumentParser("make soak ARGS=", description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append", help="default: each in turn")
    parser.add_argument("--runs", type=int, default=100_000, help="at least this many runs")
    parser.add_argument("--faults", type=int, default=200, help="this many faults")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lease", type=float, default=4, help="in seconds")
    parser.add_argument("--rate", type=float, default=200, help="most calls a second")
    parser.add_argument("--broken", action="store_true", help="break the lock on Redis on purpose")
    parser.add_argument("--keep", action="store_true", help="keep history and logs of a clean run")
    return vars(parser.parse_args())


def show(store, report, seconds):
    totals = {**report.totals, "faults": report.faults.total()}
    print(f"\n{store}, {seconds:.0f} s:", ", ".join(f"{n:,} {name}" for name, n in totals.items()))
    print("  " + ", ".join(f"{n} {name}" for name, n in sorted(report.faults.items())))
    for name in BROKEN + APART:
        print(f"  {name:28}{len(report.findings[name]):6}{'  (counted apart)' * (name in APART)}")
        for example in report.broken.get(name, [])[:EXAMPLES]:
            print(f"      {example}")
    for name, (early, late) in report.usage.items():
        units = zip(early, late, ("MiB", "threads", "descriptors"), strict=True)
        changes = ", ".join(f"{round(a, 1):g} -> {round(b, 1):g} {unit}" for a, b, unit in units)
        print(f"  {name:16}{changes}{'  GROWS' * (name in report.growing)}", flush=True)


def main():
    # Servers and workers have process groups of their own, so only an orderly exit ends them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options = parse_arguments()
    stores, keep, failed = options.pop("store") or STORES, options.pop("keep"), False
    folder = Path(tempfile.mkdtemp(prefix="soak"))
    print(f"History and logs are in {folder}.", flush=True)
    with RabbitMQ(folder) as broker:
        for store in stores:
            (folder / store).mkdir()
            started, say = time.monotonic(), partial(print, file=sys.stderr)
            report = soak(store, folder / store, broker.url, say=say, **options)
            show(store, report, time.monotonic() - started)
            failed = failed or bool(report.broken or report.growing)
    if not (failed or keep):
        shutil.rmtree(folder)
    return failed


sys.exit(main())
