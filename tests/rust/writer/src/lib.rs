//! `store_rows` has every kind of argument that no released operator has yet: written tensors, text and an optional
//! flag. tests/python/test_written_arguments.py builds it into a shim of its own.

#![allow(dead_code, non_camel_case_types, clippy::missing_safety_doc)]

// The library's own sources, without its operators or backends.
#[path = "../../../../rust/capi/src/call.rs"]
mod call;
#[path = "../../../../rust/capi/src/context.rs"]
mod context;
#[path = "../../../../rust/capi/src/declare.rs"]
mod declare;
#[path = "../../../../rust/capi/src/launch.rs"]
mod launch;
#[path = "../../../../rust/capi/src/reader.rs"]
mod reader;
#[path = "../../../../rust/capi/src/sized.rs"]
mod sized;
#[path = "../../../../rust/capi/src/status.rs"]
mod status;
#[path = "../../../../rust/capi/src/tensor.rs"]
mod tensor;

mod store;

use std::ffi::c_char;

use mie_core::Result;

use crate::call::{Arguments, Checked};
use crate::context::mie_context;
use crate::reader::{Field, Reader};
use crate::sized::Growable;
use crate::status::mie_status;
use crate::store::Problem;
use crate::tensor::*;

declare::operator! {
    /// `cache[slots[t]] = rows[t]`, and the same for `mirror`.
    fn store_rows;

    struct mie_store_rows_args {
        /// [T, D]
        rows: *const mie_tensor,
        /// [slots, D]
        cache: *mut mie_tensor,
        /// [T]; -1 is skipped.
        slots: *const mie_tensor,
        /// Optional. Like cache.
        mirror: *mut mie_tensor,
        /// "forward" or "reversed".
        order: *const c_char = c"forward".as_ptr(),
        /// The rows are negated if this is 1, doubled if it is 0, and else stored as they are.
        negate: i64 = MIE_UNSET,
    }
    into Problem::Store(store::Args);
}
