"""Fills the generated blocks of the README and of docs/performance.md, and draws the chart, from saved results."""

import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import chart
import tables
from results import Report, Result
from tables import factor
from workloads import JOBS

PAGES, CHART, PICTURE = ["README.md", "docs/performance.md"], "docs/benchmark.svg", "docs/headline.svg"
BLOCK = re.compile(r"<!-- figures: (\S+) -->\n.*?<!-- end -->", re.DOTALL)
MISSING = "This has not been measured. Run `make figures`."
# What each finished section saved, by its name.
Results = Mapping[str, Any]


class Headline(NamedTuple):
    job: str
    peer: str
    text: str
    # Its speed-ups in the picture, by their labels.
    bars: dict[str, float]


def jobs_of(saved: dict[str, Any]) -> Iterator[tuple[str, list[Result]]]:
    for job, lines in Report.restore(saved).by_job(JOBS).items():
        yield job, [result for results in lines.values() for result in results]


def headlines(results: Results) -> Iterator[Headline]:
    if serving := results.get("serving"):
        steps = [step for step in serving["steps"] if step["stock"]]
        gains = {step["name"]: step["stock"] / step["whole"] for step in steps}
        job = f"Serving one DeepSeek-V3.2 layer in vLLM, with {steps[0]['experts']} FP8 experts"
        text = "; ".join(f"{factor(gain)} in {step}" for step, gain in gains.items())
        peer = "That layer in bf16 on vLLM's own products, with our attention"
        yield Headline(job, peer, text, {f"A V3.2 layer in vLLM: {step}": gain for step, gain in gains.items()})
    if models := results.get("pretrained"):
        # The first model's first two rows are a prompt and a token.
        model = models[0]["title"].split(", ")[0]
        gains = {
            job["title"].split(", ", 1)[1]: job["stock"]["bfloat16"] / job["ours"]["bfloat16"] for job in models[:2]
        }
        text = "; ".join(f"{factor(gain)} for {step}" for step, gain in gains.items())
        bars = {f"{model} in bf16: {step}": gain for step, gain in gains.items()}
        yield Headline(f"{model} in bf16 under `accelerate()`", "The same bf16 model on stock PyTorch", text, bars)
    for job, rows in jobs_of(results["operators"]) if "operators" in results else ():
        has_ggml = any(peer.startswith("ggml") for row in rows for peer in row.peers)
        peer = "The faster of PyTorch and, where it has the format, ggml" if has_ggml else "The fastest PyTorch form"
        speedups = [row.speedup for row in rows]
        median = statistics.median(speedups)
        yield Headline(job, peer, f"{tables.span(speedups)}, median {factor(median)}", {f"{job}: median": median})


def blocks(results: Results, origins: Results, reasons: Mapping[str, str]) -> dict[str, str]:
    """The text of every block. `origins` has each finished section's machine, commit and versions."""

    def listed(key: str) -> str:
        return "; ".join(dict.fromkeys(origin[key] for origin in origins.values()))

    def block(section: str, text: Callable[[Any], str]) -> str:
        return text(results[section]) if section in results else MISSING

    def operators(saved: dict[str, Any]) -> str:
        parts = [f"### {job}\n\n{tables.operators(rows, reasons)}" for job, rows in jobs_of(saved)]
        picture = f"![Each row's speed-up over its best peer, by job]({Path(CHART).name})"
        return "\n\n".join([picture, f"The machine is {Report.restore(saved).caption}.", *parts])

    rows = [[line.job, line.peer, line.text] for line in headlines(results)]
    headline = tables.markdown_table(["Job", "Measured against", "Speed-up"], rows, "<<<")
    versions = ", ".join(dict.fromkeys(part for origin in origins.values() for part in origin["versions"].split(", ")))
    setting = f"- Machine: {listed('machine')}\n- Versions: {versions}\n- Commit: {listed('commit')}"
    return {
        "headline": f"![The speed-ups of the table below]({PICTURE})\n\n{headline}\n\nMeasured on {listed('machine')}."
        if rows
        else MISSING,
        "machine": setting if origins else MISSING,
        "operators": block("operators", operators),
        "scaling": block("scaling", lambda saved: tables.scaling(saved["ratios"])),
        "calls": block("scaling", lambda saved: tables.call_costs(saved["costs"])),
        "cores": block("cores", str.strip),
        "pretrained": block("pretrained", lambda saved: tables.accelerated(saved, reasons)),
        "accelerated": block("accelerated", lambda saved: tables.accelerated(saved, reasons)),
        "sparsity": block("sparsity", lambda saved: tables.sparsity(saved, reasons)),
        "layers": block("layers", lambda saved: tables.layers(saved, reasons)),
        "serving": block("serving", tables.serving),
    }


def filled(root: Path, texts: Mapping[str, str]) -> dict[Path, str]:
    """Each page with its blocks replaced. Every block must have a text, and every text one block."""
    pages = {root / name: (root / name).read_text() for name in PAGES}
    found = sorted(name for page in pages.values() for name in BLOCK.findall(page))
    if found != sorted(texts):
        raise ValueError(f"{' and '.join(PAGES)} have the blocks {found}, but must have {sorted(texts)}")
    return {
        path: BLOCK.sub(lambda block: f"<!-- figures: {block[1]} -->\n\n{texts[block[1]]}\n\n<!-- end -->", page)
        for path, page in pages.items()
    }


def write(root: Path, results: Results, origins: Results, reasons: Mapping[str, str]) -> None:
    for path, page in filled(root, blocks(results, origins, reasons)).items():
        path.write_text(page)
    for picture in (CHART, PICTURE):
        (root / picture).unlink(missing_ok=True)
    if lines := [line.bars for line in headlines(results)]:
        chart.draw_bars(lines, root / PICTURE)
    if "operators" in results:
        report = Report.restore(results["operators"])
        chart.draw(report.by_job(JOBS), report.machine, root / CHART)
