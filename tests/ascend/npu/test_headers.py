"""What we declare by hand agrees with the headers in the makers' wheels."""

import re
from pathlib import Path

import calls
import headers
import pytest

ROOT = Path(__file__).parents[3]
LIBRARY = ROOT / "rust/ascend/src/cann/acl.rs"
STANDIN = ROOT / "tests/rust/cann_standin/cpp"

# What the calling convention sees of each C type that is not a pointer.
C_CLASSES = {"void": "void", "size_t": "u64", "uint64_t": "u64", "int64_t": "i64", "uint32_t": "u32"}
C_CLASSES |= dict.fromkeys(["aclrtStream", "aclrtEvent", "aclrtContext", "aclmdlRI"], "pointer")
C_CLASSES |= dict.fromkeys(["int", "int32_t", "aclError", "aclnnStatus"], "i32")
RUST_CLASSES = {"Status": "i32", "Executor": "pointer"}


def rust_class(rust_type):
    return "pointer" if rust_type.startswith("*") else RUST_CLASSES.get(rust_type, rust_type)


def c_class(c_type):
    if c_type.endswith("*"):
        return "pointer"
    return "i32" if re.search(rf"\}}\s*{c_type};", headers.acl()) else C_CLASSES[c_type]


def c_signature(text, function):
    result, parameters = headers.prototype(text, function)
    return c_class(result), [c_class(c_type) for c_type, _ in parameters]


def test_the_librarys_values():
    ours = {name: int(value) for name, value in re.findall(r"const (ACL_\w+): i32 = (\d+);", LIBRARY.read_text())}
    theirs = headers.constants(headers.acl())
    assert len(ours) == LIBRARY.read_text().count("const ACL_") > 0
    assert ours == {name: theirs.get(name) for name in ours}


def test_the_librarys_runtime_and_descriptor_prototypes():
    source = headers.read_sources([LIBRARY])
    declared = re.findall(r'type (\w+) =\s*unsafe extern "C" fn\(([^)]*)\) -> ([^;]+);', source)
    assert len(declared) == source.count('extern "C"') > 0
    for function, parameters, result in declared:
        ours = rust_class(result), [rust_class(rust_type.strip()) for rust_type in re.findall(":([^,]+)", parameters)]
        if function == "SecondCall":
            assert ours == c_signature(headers.packages(), "aclnnLaserAttention")
        elif "Executor" not in function:  # Neither wheel has the header that declares these two.
            assert ours == c_signature(headers.acl(), function), function


def test_the_standins_values():
    ours = headers.constants(headers.read_sources([STANDIN / "acl.h"]))
    theirs = headers.constants(headers.acl())
    assert len(ours) > 20
    assert ours == {name: theirs.get(name) for name in ours}


def test_the_standins_runtime_and_descriptor_prototypes():
    source = headers.read_sources([*STANDIN.glob("runtime/*.cpp"), STANDIN / "base/descriptors.cpp"])
    functions = re.findall(r"^\w[\w *]* (acl\w+)\(", source, flags=re.MULTILINE)
    assert len(functions) > 40
    for function in functions:
        assert c_signature(source, function) == c_signature(headers.acl(), function), function


@pytest.mark.parametrize("name", ["la", "la_preprocess", "estimate", "ada"])
def test_the_arguments_that_reach_mindiesds_operators(name, standin):
    """The library calls through the stand-in's prototype and gets the right answer, so this covers both."""
    call = calls.build(name)
    calls.assert_same(call.to("npu")(), call(), call.nan_filled)
    (launch,) = [launch for launch in standin.launches() if launch["package"] == "mindiesd"]
    _, parameters = headers.prototype(headers.packages(), launch["name"] + "GetWorkspaceSize")

    def stem(parameter):
        return re.sub("(Optional|Out)+$", "", parameter)

    ours = [(argument["c_type"], stem(argument["name"])) for argument in launch["arguments"]]
    assert ours == [(c_type, stem(parameter)) for c_type, parameter in parameters[:-2]]
