"""A benchmark run's figures, and saving them as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def save(path: Path | None, figures: object) -> None:
    """An interruption leaves the old file or the new one, whole."""
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(figures, indent=2) + "\n")
        draft.replace(path)


@dataclass
class Result:
    """One row. Times are in seconds."""

    name: str
    operator: str
    shape: str
    ours: float
    peers: dict[str, float]
    limit: float
    limit_kind: str  # "FMA", "copy" or "read"

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def share(self) -> float:
        return self.limit / self.ours

    @property
    def speedup(self) -> float:
        return self.peers[self.best_peer] / self.ours


@dataclass
class Report:
    machine: str
    peak_flops: float
    results: list[Result]
    bf16_peak_flops: float | None = None

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Report":
        results = [Result(**result) for result in saved["results"]]
        return cls(saved["machine"], saved["peak_flops"], results, saved.get("bf16_peak_flops"))

    @property
    def caption(self) -> str:
        bf16 = f", bf16 peak {self.bf16_peak_flops / 1e9:.0f}" if self.bf16_peak_flops else ""
        return f"{self.machine}; f32 FMA peak {self.peak_flops / 1e9:.0f} GFLOP/s{bf16}"

    def least_time(self, flops: float, bf16_share: float) -> float:
        """With each product at the peak of the unit that it runs on."""
        return flops * (bf16_share / (self.bf16_peak_flops or self.peak_flops) + (1 - bf16_share) / self.peak_flops)

    def by_job(self, jobs: Mapping[str, Mapping[str, Sequence[str]]]) -> dict[str, dict[str, list[Result]]]:
        """The results under each job and title that has some. `jobs` names the operators under each."""
        grouped: dict[str, dict[str, list[Result]]] = {}
        for job, titles in jobs.items():
            for title, operators in titles.items():
                if results := [result for result in self.results if result.operator in operators]:
                    grouped.setdefault(job, {})[title] = results
        return grouped
