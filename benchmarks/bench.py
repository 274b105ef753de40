"""seekloader beside torch's DataLoader, torchdata, Grain and SPDL. See docs/performance.md."""

import argparse
import os
import time
import warnings

# Contenders are forked, which is safe only while this process has no thread pools.
os.environ["OMP_NUM_THREADS"] = "1"

import limit
import remote
import report
import scale
import streams
import throughput
import workloads
from contenders import OURS, able
from harness import interleaved, medians
from workloads import WORKLOADS

OTHERS = {
    "limit": lambda rounds, tiny: report.limit(limit.measure(rounds, tiny)),
    "waiting": lambda rounds, tiny: report.in_flight(
        "30 ms rows, 256 in flight",
        remote.waiting(rounds, tiny),
        remote.ROWS_IN_FLIGHT / remote.WAIT,
    ),
    "served": lambda rounds, tiny: report.in_flight(
        "100 kB JPEGs, 64 in flight", remote.served(rounds, tiny)
    ),
    "memory": lambda rounds, tiny: report.strings(remote.memory(tiny)),
    "streams": lambda rounds, tiny: report.streams(streams.measure(rounds, tiny)),
    "waits": lambda rounds, tiny: report.waits(
        medians(interleaved(throughput.waits, [OURS, "torch", "torchdata"], rounds))
    ),
    "shuffle": lambda rounds, tiny: report.shuffle(
        medians(interleaved(scale.epochs, [OURS, "torch"], rounds, 100 if tiny else scale.EPOCH))
    ),
    "growth": lambda rounds, tiny: report.growth(
        scale.growth(rounds, (10**5, 10**12) if tiny else scale.SIZES)
    ),
}
SLOW = ("waits", "shuffle")  # Only `--only` and `--tiny` run these.


def main():
    everything = [*WORKLOADS, *OTHERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=everything)
    parser.add_argument("--rounds", type=int, default=3)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="update docs/performance.md")
    mode.add_argument("--tiny", action="store_true", help="only show that it runs")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    args.only = args.only or [name for name in everything if args.tiny or name not in SLOW]
    warnings.filterwarnings("ignore", "This DataLoader will create|.*set_vital")
    if args.tiny:
        workloads.STORED = 2

    started = time.perf_counter()
    rates, sections = {}, {"machine": report.machine()}
    print(sections["machine"], end="\n\n", flush=True)
    for workload in (WORKLOADS[name] for name in args.only if name in WORKLOADS):
        print(f"{workload.title} ...", flush=True)
        names = able(workload.workers)
        # Without workers a turn can be short, and many short turns even out the machine's moods.
        rounds = args.rounds * (1 if workload.workers else 10)
        if args.tiny:  # Some peers take seconds to start their workers, so they run only once.
            rounds, workers = 1, min(workload.workers, 1)
            workload = workload._replace(seconds=0.01, batch_size=2, workers=workers)
            names = [OURS, "torch"] if rates and workload.workers else names
        rates[workload.title] = interleaved(throughput.rates, names, rounds, workload)
    if rates:
        print("", report.throughput(rates), sep="\n", end="\n\n", flush=True)
    for name in (name for name in args.only if name in OTHERS):
        print(f"{name} ...", flush=True)
        sections[name] = OTHERS[name](1 if args.tiny else args.rounds, args.tiny)
        print(sections[name], end="\n\n", flush=True)
    print(f"It took {time.perf_counter() - started:.0f} seconds.")
    if args.write:
        whole = len(rates) == len(WORKLOADS)  # A part of the table never replaces all of it.
        if whole:
            sections["throughput"] = report.throughput(rates)
        report.write(sections, report.chart(rates) if whole else None)


if __name__ == "__main__":
    main()
