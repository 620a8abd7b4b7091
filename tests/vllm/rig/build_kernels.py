"""Builds a few of vLLM's own CPU kernels from its sdist. Usage: build_kernels.py SOURCES LIBRARY

They are what the plugin's bookkeeping is compared with, and the stock experts of the benchmark.
vLLM's own build fetches oneDNN from the network. Without it, matrix products are PyTorch's.
"""

import re
import subprocess
import sys
from pathlib import Path

import torch

FILES = "activation block_table cpu_fused_moe input_batch layernorm pos_encoding sampling_kernels utils".split()  # noqa: SIM905
OPERATORS = (
    r"\w+_block_table_cpu|compute_slot_mapping_cpu|prepare_\w+_cpu|get_prompt_\w+_cpu|combine_\w+_cpu|post_update_cpu"
    r"|\w+_argmax|gumbel_sample_cpu|apply_logit_bias_cpu|init_cpu_memory_env"
    r"|silu_and_mul|rms_norm|fused_add_rms_norm|rotary_embedding|prepack_moe_weight|cpu_fused_moe"
)

sources, library = map(Path, sys.argv[1:])
bindings = (sources / "csrc/cpu/torch_bindings.cpp").read_text()
statements = re.findall(rf'ops\.(?:def|impl)\(\s*"(?:{OPERATORS})[("].*?\);\n', bindings, re.DOTALL)
unit = library.with_suffix(".cpp")
includes = "".join(f'#include "cpu/{name}.cpp"\n' for name in FILES)
unit.write_text(f"{includes}#include <torch/library.h>\nTORCH_LIBRARY(_C, ops) {{\n{''.join(statements)}}}\n")

root = Path(torch.__file__).parent
folders = [sources / "csrc", sources / "csrc/cpu", root / "include", root / "include/torch/csrc/api/include"]
subprocess.run(
    [
        *("g++", "-O2", "-std=c++20", "-shared", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-mfma"),
        *("-DVLLM_CPU_EXTENSION", "-DVLLM_STANDALONE_CPU_MRV2", "-DVLLM_NUMA_DISABLED"),
        *(f"-I{folder}" for folder in folders),
        *(unit, f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-o", library),
    ],
    check=True,
)
