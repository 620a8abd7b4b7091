"""Run outside the checkout, by an environment that has just had mie_ops installed. Usage: check.py VERSION SOURCES"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import mie_ops

version, sources = sys.argv[1], Path(sys.argv[2]).resolve()
environment = Path(sys.prefix).resolve()

assert mie_ops.__version__ == importlib.metadata.version("mie_ops") == version
assert Path(mie_ops.__file__).resolve().is_relative_to(sources), mie_ops.__file__
assert Path(mie_ops.__file__).with_name("py.typed").exists()
loaded = {
    line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libmie_ops" in line
}
assert len(loaded) == 2 and all(Path(file).is_relative_to(environment) for file in loaded), loaded

# Small integers make every score exact, so a stable sort gives the one right answer.
torch.manual_seed(0)
query, key, weights = (torch.randint(-4, 5, shape) for shape in [(1, 1, 64, 128), (32, 256, 1, 128), (1, 1, 64, 1)])
table = torch.randperm(32, dtype=torch.int32)[None]
indices = torch.ops.mie_ops.npu_lightning_indexer(
    query.bfloat16(),
    key.bfloat16(),
    weights.bfloat16(),
    actual_seq_lengths_query=torch.tensor([1]),
    actual_seq_lengths_key=torch.tensor([8192]),
    block_table=table,
)
logits = query[0, 0].double() @ key[table[0]].reshape(8192, 128).double().T
scores = (weights[0, 0] * logits.relu()).sum(0)
assert indices.flatten().tolist() == scores.argsort(descending=True, stable=True)[:2048].tolist()

with tempfile.TemporaryDirectory() as folder:
    consumer, client = Path(__file__).with_name("consumer"), Path(__file__).parents[1] / "abi/client.c"
    os.environ["PKG_CONFIG_PATH"] = f"{mie_ops.cmake_prefix_path}/lib/pkgconfig"
    for command in (
        ["cmake", "-S", consumer, "-B", folder, f"-DCMAKE_PREFIX_PATH={mie_ops.cmake_prefix_path}"],
        ["cmake", "--build", folder],
        ["sh", "-c", 'cc "$0" $(pkg-config --cflags --libs mie_ops) -lm -o "$1"/through_pkg_config', client, folder],
    ):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    for program in ("through_cmake", "through_pkg_config"):
        subprocess.run([Path(folder, program)], env={}, check=True, stdout=subprocess.DEVNULL)
