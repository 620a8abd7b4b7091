"""Times every operator beside the best PyTorch form and the machine's limit, and draws a chart.

The limit is the multiply-add peak of the units in use, or for memory-bound rows a plain copy of the input or one read
of the weights. A row whose result differs from PyTorch's gets no figures, and makes the exit status 1.
"""

import argparse
import json
import sys
import timeit
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

import chart
import machine
import tables
from results import Report, Result, save
from timing import best_times
from workloads import JOBS, ROWS, Row, Workload


def prepared(rows: list[Row]) -> Iterator[tuple[Row, Workload]]:
    """Builds one row's tensors at a time, behind a progress bar."""
    for row in (progress := tqdm(rows, unit="row", leave=False)):
        progress.set_description(row.name)
        torch.manual_seed(0)
        yield row, row.make()


def agrees(row: Row, work: Workload, peers: dict[str, Callable[[], Tensor]]) -> bool:
    ours = work.ours()
    differing = [name for name, peer in peers.items() if not work.agree(ours, peer())]
    if differing:
        tqdm.write(f"FAILED: {row.name} differs from these PyTorch forms: {', '.join(differing)}", file=sys.stderr)
    return not differing


def check(rows: list[Row]) -> bool:
    passed = 0
    for row, work in prepared(rows):
        if agrees(row, work, work.peers):
            tqdm.write(f"{row.name} agrees with PyTorch")
            passed += 1
    return passed == len(rows)


def measure(row: Row, work: Workload, report: Report, seconds: float) -> Result:
    peers = work.peers | work.compiled_peers
    once = {name: timeit.timeit(peer, number=1) for name, peer in peers.items()}
    # A slow peer that is far behind another is not timed again.
    hopeless = max(0.1, 3 * min(once.values()))
    calls = {name: peer for name, peer in peers.items() if once[name] < hopeless} | {"ours": work.ours}
    if (source := work.copied) is not None:
        target = source.clone()
        calls["copy"] = lambda: target.copy_(source)
    times = once | best_times(calls, seconds)
    limit, kind = (times["copy"], "copy") if "copy" in times else (report.least_time(work.flops, row.bf16_share), "FMA")
    if work.read and (reading := work.read / machine.read_rate()) > limit:
        limit, kind = reading, "read"
    return Result(row.name, row.operator, work.shape, times["ours"], {name: times[name] for name in peers}, limit, kind)


def benchmark(rows: list[Row], seconds: float, saved: Path, resume: bool) -> Report:
    if resume and saved.exists():
        report = Report.restore(json.loads(saved.read_text()))
        if report.machine != machine.describe():
            sys.exit(f"{saved} comes from {report.machine}, so it cannot be resumed here")
    else:
        report = Report(machine.describe(), machine.peak_flops(), [], machine.bf16_peak_flops())
    done = {result.name for result in report.results}
    for row, work in prepared([row for row in rows if row.name not in done]):
        torch.compiler.reset()
        if not agrees(row, work, work.peers | work.compiled_peers):
            continue
        result = measure(row, work, report, seconds)
        report.results.append(result)
        save(saved, asdict(report))  # so that an interrupted run can be drawn or resumed
        line = f"{row.name:22} {result.ours * 1e3:8.2f} ms {result.share:4.0%} of the limit {result.speedup:5.2f}x"
        if result.share < row.target_share or result.speedup < row.target_speedup:
            line += f"  (target: {row.target_share:.0%}, {row.target_speedup}x)"
        tqdm.write(line, file=sys.stderr)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Rows: {', '.join(row.name for row in ROWS)}.")
    parser.add_argument("prefixes", nargs="*", metavar="NAME-PREFIX", help="run only the rows that start so")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="only compare results: no timing, no torch.compile")
    mode.add_argument("--redraw", action="store_true", help="print and draw the saved results without running")
    mode.add_argument("--resume", action="store_true", help="keep the saved results, and run only the missing rows")
    parser.add_argument("--chart", type=Path, default=Path("build/bench.png"), help="PNG or SVG (default: %(default)s)")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="results (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=2.0, help="to time each form for (default: %(default)s)")
    args = parser.parse_args()
    for prefix in args.prefixes:
        if not any(row.name.startswith(prefix) for row in ROWS):
            parser.error(f"no row starts with '{prefix}'; the rows are {', '.join(row.name for row in ROWS)}")
    if args.chart.suffix not in (".png", ".svg"):
        parser.error(f"--chart is {args.chart}, but must end in .png or .svg")
    prefixes = tuple(args.prefixes or [""])
    rows = [row for row in ROWS if row.name.startswith(prefixes)]

    if args.check:
        sys.exit(0 if check(rows) else 1)
    if args.redraw:
        if not args.json.exists():
            parser.error(f"there are no saved results in {args.json}")
        report = Report.restore(json.loads(args.json.read_text()))
        report.results = [result for result in report.results if result.name.startswith(prefixes)]
        if not report.results:
            parser.error(f"{args.json} has none of these rows")
    else:
        report = benchmark(rows, args.seconds, args.json, args.resume)
    if report.results:
        print(report.caption, tables.operators(report.results, {row.name: row.reason for row in ROWS}), sep="\n\n")
        chart.draw(report.by_job(JOBS), report.machine, args.chart)
        print(f"\nThe chart is in {args.chart} and the figures are in {args.json}", file=sys.stderr)
    if not args.redraw and len(report.results) < len(rows):
        sys.exit(f"FAILED: {len(rows) - len(report.results)} of {len(rows)} rows differ from PyTorch")


if __name__ == "__main__":
    main()
