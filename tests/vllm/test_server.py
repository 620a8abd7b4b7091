"""`vllm serve` answers concurrent requests with the float twin's tokens."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import engine
from tiny import NEW_TOKENS, PROMPTS

OPTIONS = [
    *("--skip-tokenizer-init", "--dtype", "float32", "--attention-config.indexer_kv_dtype", "float32"),
    *("--max-num-batched-tokens", "64", "--kv-cache-memory-bytes", str(64 << 20)),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def serve(checkpoint, port):
    return ["serve", str(checkpoint.folder), "--host", "127.0.0.1", "--port", str(port), *OPTIONS]


def check_answers(checkpoint, port, is_running):
    deadline = time.monotonic() + 600
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        assert is_running() and time.monotonic() < deadline, "vllm serve did not start"
        time.sleep(0.5)

    def complete(prompt):
        body = dict(prompt=prompt, max_tokens=NEW_TOKENS, temperature=0, return_token_ids=True)
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=600) as response:
            return json.load(response)["choices"][0]["token_ids"]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(complete, 2 * PROMPTS)) == 2 * checkpoint.greedy


def test_the_command_with_nothing_but_our_wheel_beside_it(checkpoint):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | engine.UNPINNED
    port = free_port()
    process = subprocess.Popen(["vllm", *serve(checkpoint("v4-flash"), port)], env=environment, start_new_session=True)
    try:
        check_answers(checkpoint("v4-flash"), port, lambda: process.poll() is None)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("kind", ["v32-int8", "glm-fp8", "glm-int4"])
def test_other_formats(checkpoint, kind):
    with engine.command(*serve(checkpoint(kind), port := free_port())) as is_running:
        check_answers(checkpoint(kind), port, is_running)


def test_the_recipe_for_two_machines(checkpoint):
    model, port = checkpoint("v32-fp8"), free_port()
    both = ["--pipeline-parallel-size", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    with (
        engine.command(*serve(model, port), *both, "--node-rank", 0) as first,
        engine.command("serve", model.folder, *OPTIONS, *both, "--node-rank", 1, "--headless") as second,
    ):
        check_answers(model, port, lambda: first() and second())
