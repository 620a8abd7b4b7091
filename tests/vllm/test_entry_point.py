"""What the entry point loads. Each case is a new process, with a stand-in for vLLM, so that it starts in no time."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

kind = sys.argv[1]
registered, checked = {}, []


class Platform:
    check_and_update_config = staticmethod(checked.append)

    def is_cpu(self):
        return kind == "cpu"


registry = SimpleNamespace(register_model=registered.__setitem__)
sys.modules["vllm"] = SimpleNamespace(__path__=[], ModelRegistry=registry)
sys.modules["vllm.platforms"] = SimpleNamespace(current_platform=Platform())
quantization = "vllm.model_executor.layers.quantization"
sys.modules[quantization] = SimpleNamespace(register_quantization_config=lambda name: lambda config: None)
sys.modules[f"{quantization}.base_config"] = SimpleNamespace(QuantizationConfig=object)
sys.modules["torch"] = SimpleNamespace(nn=SimpleNamespace(Module=object), dtype=object)

(plugin,) = entry_points(group="vllm.general_plugins", name="mie_ops")
plugin.load()()
other_model = SimpleNamespace(model_config=SimpleNamespace(architecture="LlamaForCausalLM"))
Platform.check_and_update_config(other_model)

assert checked == [other_model]
assert "mie_ops" not in sys.modules
assert "libmie_ops" not in Path("/proc/self/maps").read_text()
print(len(registered))
"""


@pytest.mark.parametrize(
    ("switch", "kind", "registered"),
    [("0", "cpu", 0), ("", "gpu", 0), ("", "npu", 0), ("", "cpu", 4)],
    ids=["off", "gpu", "npu", "another model"],
)
def test_loads_nothing_that_it_does_not_need(switch, kind, registered):
    command = [sys.executable, "-c", SCRIPT, kind]
    assert int(subprocess.check_output(command, env=os.environ | {"MIE_OPS_VLLM": switch})) == registered
