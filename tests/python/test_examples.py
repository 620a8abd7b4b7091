"""Runs each example as a user would, with small settings. An example exits with an error if its own check fails."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run(example, arguments, folder, status=0, launcher=""):
    command = [sys.executable, *launcher.split(), EXAMPLES / example, *arguments.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def files_in(folder):
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def test_demo(tmp_path):
    output = run("demo.py", "--no-timings", tmp_path)
    assert "The float twin agrees" in output and output.count("matches PyTorch") == 6
    assert files_in(tmp_path) == []


def test_deepseek_layers(tmp_path):
    output = run("deepseek_layers.py", "--prompts 150 33 1 --new-tokens 6", tmp_path)
    assert output.count("layer matches dense PyTorch") == 2
    assert files_in(tmp_path) == []


def test_video_sparse_attention(tmp_path):
    assert "of the blocks kept" in run("video_sparse_attention.py", "--frames 3", tmp_path)
    assert files_in(tmp_path) == ["build/block_mask.png"]
    assert (tmp_path / "build/block_mask.png").read_bytes().startswith(b"\x89PNG")


def test_video_sparse_attention_fails_when_too_little_is_kept(tmp_path):
    output = run("video_sparse_attention.py", "--frames 2 --threshold 0.1 --picture mask.svg", tmp_path, status=1)
    assert "FAILED: the error is above" in output
    assert files_in(tmp_path) == ["mask.svg"]


def test_sparse_training_on_two_processes(tmp_path):
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    output = run("sparse_training.py", "--steps 80", tmp_path, launcher=torchrun)
    assert output.count("recall") == 3 and output.count("has the first one's weights") == 2
    assert files_in(tmp_path) == []


def test_sparse_training_fails_when_nothing_is_learnt(tmp_path):
    assert "FAILED: the indexer's recall" in run("sparse_training.py", "--steps 1", tmp_path, status=1)


def test_hstu_training(tmp_path):
    output = run("hstu_training.py", "--steps 40 --users 32 --longest 64", tmp_path)
    assert "The loss fell" in output
    assert output.count("MiB") == 2
    assert files_in(tmp_path) == []
