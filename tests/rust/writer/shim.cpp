// The shim's own sources, with `store_rows` in place of its operators.
#include "call.cpp"
#include "npu.cpp"
#include "store_rows.h"

// clang-format off
MIE_OPERATOR(store_rows, R"((Tensor rows, Tensor(a!) cache, Tensor slots, *, Tensor(b!)? mirror=None,
    str order='forward', bool? negate=None) -> ())")
