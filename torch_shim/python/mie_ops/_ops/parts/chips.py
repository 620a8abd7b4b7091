"""Which Ascend chip this is, for the limits that must be met before the library sees a call."""

import torch


def is_ascend_950() -> bool:
    npu = getattr(torch, "npu", None)
    return npu is not None and npu.is_available() and npu.get_device_name().startswith(("Ascend950", "Ascend910_95"))
