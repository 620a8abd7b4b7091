"""Checks what a wheel holds. Usage: contents.py WHEEL"""

import email
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import abi3info
from abi3info.models import PyVersion

wheel = Path(sys.argv[1])
project, version, python, abi, platform = wheel.stem.split("-")
assert (project, python, abi) == ("mie_ops", "py3", "none") and "linux" in platform, wheel.name

checkout = Path(__file__).parents[2]
package = checkout / "torch_shim/python/mie_ops"
info = f"mie_ops-{version}.dist-info"
expected = {
    "mie_ops_vllm/__init__.py",
    "mie_ops_vllm/quantization.py",
    "py.typed",
    "integrations/_patching/restated.json",
    "include/mie_ops.h",
    "include/mie_ops.hpp",
    "lib/libmie_ops.so",
    "lib/libmie_ops.so.1",
    "lib/libmie_ops_torch.so",
    "lib/cmake/mie_ops/mie_opsConfig.cmake",
    "lib/cmake/mie_ops/mie_opsConfigVersion.cmake",
    "lib/pkgconfig/mie_ops.pc",
    *(str(source.relative_to(package)) for source in package.rglob("*.py")),
}

with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
    names = {name.removeprefix("mie_ops/") for name in archive.namelist() if not name.startswith(info)}
    assert names == expected, f"missing {expected - names}, unexpected {names - expected}"
    assert f"{info}/licenses/LICENSE" in archive.namelist()

    metadata = email.message_from_bytes(archive.read(f"{info}/METADATA"))
    assert metadata["License-Expression"] == "Apache-2.0"
    assert [needed for needed in metadata.get_all("Requires-Dist") if "extra" not in needed] == ["torch>=2.10"]
    for name in expected:
        if name.endswith((".cmake", ".pc")):
            assert str(checkout.resolve()).encode() not in archive.read(f"mie_ops/{name}"), f"{name} names the checkout"

    # One wheel serves every Python and PyTorch only if the shim uses neither's unstable interface.
    shim = archive.extract("mie_ops/lib/libmie_ops_torch.so", folder)
    dynamic = subprocess.check_output(["readelf", "--dynamic", shim], text=True)
    assert re.findall(r"R(?:UN)?PATH.*\[(.*)\]", dynamic) == ["$ORIGIN"] and "python" not in dynamic, dynamic
    imported = subprocess.check_output(["nm", "-DCu", "--format=just-symbols", shim], text=True)
    assert "aoti_torch_" in imported
    unstable = re.findall(r"^_?Py.*|.*\b(?:at|c10|torch)::.*", imported, re.MULTILINE)
    stable = {x.name for x, entry in (abi3info.FUNCTIONS | abi3info.DATAS).items() if entry.added <= PyVersion(3, 10)}
    assert set(unstable) <= stable, set(unstable) - stable
    # It must also load without Python, and on a PyTorch that cannot hand tensors over.
    kinds = subprocess.check_output(["nm", "-Du", shim], text=True)
    assert not re.findall(r" U (?:_?Py|\w*pyobject).*", kinds), kinds
