"""The command behind `make simulate`. It exits with 1 if a schedule breaks a promise."""

import argparse
import math
import os
import sys
import time
from collections import Counter
from multiprocessing import Pool

from simulator.schedule import collect_less_often, report, run_schedule, run_schedules

BATCH = 200
PROGRESS_EVERY = 50_000


def parse_arguments():
    parser = argparse.ArgumentParser("make simulate ARGS=", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1_000_000, help="1 prints its trace")
    parser.add_argument("--seed", type=int, default=0, help="that of the first schedule")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    return parser.parse_args()


def main():
    arguments, started = parse_arguments(), time.monotonic()
    seeds = range(arguments.seed, arguments.seed + arguments.schedules)
    if len(seeds) == 1:
        world = run_schedule(seeds[0])
        print(report(seeds[0], world))
        return bool(world.failure)

    batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    reached, failures = Counter(), {}
    with Pool(arguments.processes, initializer=collect_less_often) as pool:
        for more_reached, more_failures in pool.imap(run_schedules, batches):
            reached.update(more_reached)
            failures |= more_failures
            if reached["schedules"] % PROGRESS_EVERY == 0:
                print(f"{reached['schedules']:,} schedules, {len(failures)} broken", flush=True)
            if time.monotonic() - started > arguments.seconds:
                break

    if failures:
        print(report(min(failures), run_schedule(min(failures))))
    for heading in ("end", "fault", "exception"):
        print(f"\n{heading.capitalize()}s:")
        for name, times in reached.most_common():
            if name[0] == heading:
                print(f"{times:12,}  {name[1]}")
    seconds = time.monotonic() - started
    print(f"\n{reached['schedules']:,} schedules in {seconds:.0f} s, {len(failures)} broken.")
    for seed, (promise, text) in list(failures.items())[:50]:
        print(f"  seed {seed}, {promise}: {text.splitlines()[-1]}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
