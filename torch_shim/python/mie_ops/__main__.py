"""`python -m mie_ops info` and `python -m mie_ops selftest`."""

import argparse
import os
import sys

from mie_ops._cli import info, selftest


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mie_ops", description="Inspects and checks this installation.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, the CANN files found, and which operators can run")
    test = commands.add_parser("selftest", help="compare every operator on a device with the CPU")
    test.add_argument("--device", default="npu", help="npu (the default), npu:N or cpu")
    arguments = parser.parse_args()
    if arguments.command == "selftest":
        # A launch that fails in torch_npu's task queue ends that queue, and with it every row that follows.
        os.environ.setdefault("TASK_QUEUE_ENABLE", "0")
        # On the samples, the vendor's definition of the loss agrees with ours.
        os.environ.setdefault("MIE_OPS_ASCEND_KL_LOSS", "vendor")
        return selftest.run(arguments.device)
    print(info.report())
    return 0


if __name__ == "__main__":
    sys.exit(main())
