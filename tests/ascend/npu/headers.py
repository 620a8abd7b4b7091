"""Reads declarations from the makers' headers, inside the torch-npu, mindiesd and vllm-ascend wheels."""

import os
import re
from functools import cache
from pathlib import Path

import torch_npu


def without_comments(text):
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


def read_sources(paths):
    return without_comments("\n".join(path.read_text(errors="replace") for path in sorted(paths)))


@cache
def acl():
    """The runtime's headers, and the descriptor functions as op-plugin declares them."""
    third_party = Path(torch_npu.__file__).parent / "include/third_party"
    descriptors = read_sources([third_party / "op-plugin/op_plugin/utils/op_api_common_base.h"])
    descriptors = re.sub(r"typedef ([\w*]+) \(\*_(acl\w+)\)", r"\1 \2", descriptors)
    return read_sources((third_party / "acl/inc/acl").rglob("*.h")) + descriptors


@cache
def packages():
    """The aclnn and GE prototypes of both packages."""
    folders = [Path(os.environ["MAKERS_FOLDER"], package) for package in ("mindiesd", "vllm_ascend")]
    return read_sources(
        path for folder in folders for part in ("op_api", "op_proto") for path in (folder / part).rglob("*.h")
    )


def constants(text):
    """Enumerators, constants and macros whose names start with ACL_."""
    values = {}
    for body in re.findall(r"\benum\b[\w :]*\{(.*?)\}", text, flags=re.DOTALL):
        value = -1
        for name, explicit in re.findall(r"(\w+)\s*(?:=\s*([^,]+))?(?:,|$)", body.strip()):
            if explicit and not re.fullmatch(r"-?\d+|0x[0-9a-fA-F]+", explicit.strip()):
                break
            value = values[name] = int(explicit, 0) if explicit else value + 1
    values |= {name: int(value) for name, value in re.findall(r"(?:const int|#define)\s+(\w+)\s+=?\s*(\d+)\b", text)}
    return {name: value for name, value in values.items() if name.startswith("ACL_")}


def prototype(text, function):
    """The result's type, and each parameter's type and name, without const."""
    declaration = re.search(rf"{function}\s*\(([^)]*)\)\s*[;{{]", text)
    result = re.search(r"\w+[\s*]+$", text[declaration.start() - 40 : declaration.start()])[0]

    def tidy(c_type):
        return re.sub(r"\bconst\b|\s", "", c_type)

    pairs = [re.fullmatch(r"(.*?[\s*]|\w+)(\w*)", part.strip(), flags=re.DOTALL) for part in declaration[1].split(",")]
    return tidy(result), [(tidy(pair[1]), pair[2]) for pair in pairs if pair and pair[0] != "void"]


def ge_prototype(ge_type):
    """The names of the inputs and outputs in order, and each attribute's type."""
    body = re.search(rf"REG_OP\({ge_type}\)(.*?)OP_END", packages(), flags=re.DOTALL)[1]
    inputs, outputs = re.findall(r"INPUT\((\w+)", body), re.findall(r"OUTPUT\((\w+)", body)
    return inputs, outputs, dict(re.findall(r"ATTR\((\w+), (\w+)", body))
