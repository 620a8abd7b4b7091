"""Fills the generated blocks of the README and of docs/performance.md, and draws the chart, from saved results."""

import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import chart
import tables
from results import Report, Result
from tables import factor
from workloads import JOBS

PAGES, CHART = ["README.md", "docs/performance.md"], "docs/benchmark.svg"
BLOCK = re.compile(r"<!-- figures: (\S+) -->\n.*?<!-- end -->", re.DOTALL)
MISSING = "This has not been measured. Run `make figures`."
# What each finished section saved, by its name.
Results = Mapping[str, Any]


def jobs_of(saved: dict[str, Any]) -> Iterator[tuple[str, list[Result]]]:
    for job, lines in Report.restore(saved).by_job(JOBS).items():
        yield job, [result for results in lines.values() for result in results]


def headline_rows(results: Results) -> Iterator[list[str]]:
    if serving := results.get("serving"):
        steps = [step for step in serving["steps"] if step["stock"]]
        gains = "; ".join(f"{factor(step['stock'] / step['whole'])} in {step['name']}" for step in steps)
        job = f"Serving one DeepSeek-V3.2 layer in vLLM, with {steps[0]['experts']} FP8 experts"
        yield [job, "That layer in bf16 on vLLM's own products, with our attention", gains]
    if models := results.get("pretrained"):
        # The first model's first two rows are a prompt and a token.
        titles = [job["title"].split(", ", 1) for job in models[:2]]
        gains = "; ".join(
            f"{factor(job['stock']['bfloat16'] / job['ours']['bfloat16'])} for {step}"
            for job, (_, step) in zip(models[:2], titles, strict=True)
        )
        yield [f"{titles[0][0]} in bf16 under `accelerate()`", "The same bf16 model on stock PyTorch", gains]
    for job, rows in jobs_of(results["operators"]) if "operators" in results else ():
        has_ggml = any(peer.startswith("ggml") for row in rows for peer in row.peers)
        peer = "The faster of PyTorch and, where it has the format, ggml" if has_ggml else "The fastest PyTorch form"
        speedups = [row.speedup for row in rows]
        yield [job, peer, f"{tables.span(speedups)}, median {factor(statistics.median(speedups))}"]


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

    rows = list(headline_rows(results))
    headline = tables.markdown_table(["Job", "Measured against", "Speed-up"], rows, "<<<")
    setting = f"- Machine: {listed('machine')}\n- Versions: {listed('versions')}\n- Commit: {listed('commit')}"
    return {
        "headline": f"{headline}\n\nMeasured on {listed('machine')}." if rows else MISSING,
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
    (root / CHART).unlink(missing_ok=True)
    if "operators" in results:
        report = Report.restore(results["operators"])
        chart.draw(report.by_job(JOBS), report.machine, root / CHART)
