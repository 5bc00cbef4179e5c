import argparse
import tempfile
from pathlib import Path

from benchmarks import chart, cost, wide, workers
from benchmarks.rig import ROOT, Result, Rig
from harness.servers import Redis, ZooKeeper

SUITES = {
    "cost": cost.measure,
    "throughput": workers.measure_throughput,
    "waiting": workers.measure_waiting,
    "lines": workers.measure_long_lines,
    "crashes": workers.measure_crashes,
    "wide": wide.measure,
}


def show(result: Result) -> None:
    verdict = ""
    if result.peers:
        verdict = f": {result.ours} / {result.best_peer} = {result.ratio:.3g}"
    if (goal := result.goal) is not None:
        met = result.ratio >= goal if result.higher_is_better else result.ratio <= goal
        verdict += f", goal {goal:g} {'met' if met else 'MISSED'}"
    print(f"{result.title}{verdict}")
    for name, value in result.values.items():
        print(
            f"    {name:<26}{value:>12,.{0 if abs(value) >= 100 else 2}f} {result.unit}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser("make bench ARGS=", description="Measure us beside our peers.")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    results = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Redis(folder) as redis,
        ZooKeeper(folder, forceSync="yes", tickTime=2000) as zookeeper,
    ):
        rig = Rig(Path(folder), redis, zookeeper, options.rounds)
        for name in options.suites or SUITES:
            for result in SUITES[name](rig):
                show(result)
                results.append(result)
            if name == "waiting" and len(charted := [r for r in results if r.chart]) > 1:
                (ROOT / "docs" / "speed.svg").write_text(chart.draw(charted))


if __name__ == "__main__":
    main()
