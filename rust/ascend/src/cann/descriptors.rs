//! A plan's arguments as C takes them, and the descriptors that this creates.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use mie_core::{DType, Result, limits};

use super::{Runtime, Status, acl};
use crate::entry::{Fractal, List, Quantised, Scalar};
use crate::view::{Storage, View};

type Destroy = unsafe extern "C" fn(descriptor: *const c_void) -> Status;

fn data_type(dtype: DType) -> i32 {
    match dtype {
        DType::F32 => acl::ACL_FLOAT,
        DType::F16 => acl::ACL_FLOAT16,
        DType::I8 => acl::ACL_INT8,
        DType::I32 => acl::ACL_INT32,
        DType::U8 => acl::ACL_UINT8,
        DType::I64 => acl::ACL_INT64,
        DType::F64 => acl::ACL_DOUBLE,
        DType::Bool => acl::ACL_BOOL,
        DType::Bf16 => acl::ACL_BF16,
        DType::F8E4M3 => acl::ACL_FLOAT8_E4M3FN,
        DType::E8M0 => acl::ACL_FLOAT8_E8M0,
    }
}

/// The `aclFormat` with which torch_npu tags a plain tensor.
fn format(rank: usize) -> i32 {
    match rank {
        3 => acl::ACL_FORMAT_NCL,
        4 => acl::ACL_FORMAT_NCHW,
        5 => acl::ACL_FORMAT_NCDHW,
        _ => acl::ACL_FORMAT_ND,
    }
}

/// Owns one call's descriptors.
pub(crate) struct Descriptors {
    runtime: &'static Runtime,
    /// The address of the plan's scratch memory.
    scratch: usize,
    owned: Vec<(*const c_void, Destroy)>,
}

impl Descriptors {
    pub(super) fn new(runtime: &'static Runtime, scratch: usize) -> Self {
        Self { runtime, scratch, owned: Vec::with_capacity(32) }
    }

    fn own(&mut self, creator: &str, descriptor: *const c_void, destroy: Destroy) -> Result<*const c_void> {
        if descriptor.is_null() {
            return Err(self.runtime.failure(creator, None));
        }
        self.owned.push((descriptor, destroy));
        Ok(descriptor)
    }

    fn tensor(&mut self, view: &View, dtype: i32) -> Result<*const c_void> {
        self.stored_tensor(view, dtype, format(view.shape.len()), &[view.storage_elements() as i64])
    }

    fn stored_tensor(&mut self, view: &View, dtype: i32, format: i32, storage: &[i64]) -> Result<*const c_void> {
        let (runtime, rank) = (self.runtime, view.shape.len());
        let shape: [i64; limits::RANK] =
            std::array::from_fn(|axis| view.shape.get(axis).map_or(0, |&size| size as i64));
        let strides = view.strides.map(|stride| stride as i64);
        let address = match view.storage {
            Storage::Caller(address) => address,
            Storage::Scratch(offset) => self.scratch.wrapping_add(offset),
        };
        // SAFETY: the arrays are as long as stated, and are copied. The host never follows the address.
        let tensor = unsafe {
            (runtime.create_tensor)(
                shape.as_ptr(),
                rank as u64,
                dtype,
                strides.as_ptr(),
                view.offset as i64,
                format,
                storage.as_ptr(),
                storage.len() as u64,
                ptr::without_provenance_mut(address),
            )
        };
        self.own("aclCreateTensor", tensor, runtime.destroy_tensor)
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        for &(descriptor, destroy) in &self.owned {
            // SAFETY: each was made by the function that `destroy` pairs with. Queued kernels no longer need it.
            unsafe { destroy(descriptor) };
        }
    }
}

pub(crate) trait Argument {
    /// The type in the C prototype.
    type Raw;
    /// As a header spells it, without `const` and spaces.
    const C_TYPE: &str;

    fn to_raw(&self, descriptors: &mut Descriptors) -> Result<Self::Raw>;
}

macro_rules! plain_arguments {
    ($($kind:ty => $raw:ty, $c_type:literal: $convert:expr;)+) => {$(
        impl Argument for $kind {
            type Raw = $raw;
            const C_TYPE: &str = $c_type;

            fn to_raw(&self, _: &mut Descriptors) -> Result<$raw> {
                Ok($convert(*self))
            }
        }
    )+};
}

plain_arguments! {
    bool => bool, "bool": std::convert::identity;
    i8 => i8, "int8_t": std::convert::identity;
    i32 => i32, "int32_t": std::convert::identity;
    i64 => i64, "int64_t": std::convert::identity;
    f64 => f64, "double": std::convert::identity;
    DType => i32, "aclDataType": data_type;
    &'static CStr => *const c_char, "char*": CStr::as_ptr;
}

impl<Present: Argument<Raw = *const c_void>> Argument for Option<Present> {
    type Raw = *const c_void;
    const C_TYPE: &str = Present::C_TYPE;

    fn to_raw(&self, descriptors: &mut Descriptors) -> Result<Self::Raw> {
        self.as_ref().map_or(Ok(ptr::null()), |present| present.to_raw(descriptors))
    }
}

impl Argument for View {
    type Raw = *const c_void;
    const C_TYPE: &str = "aclTensor*";

    fn to_raw(&self, descriptors: &mut Descriptors) -> Result<Self::Raw> {
        descriptors.tensor(self, data_type(self.dtype))
    }
}

impl Argument for Quantised {
    type Raw = *const c_void;
    const C_TYPE: &str = View::C_TYPE;

    fn to_raw(&self, descriptors: &mut Descriptors) -> Result<Self::Raw> {
        match self {
            Self::Bytes(view) => view.to_raw(descriptors),
            Self::Nibbles(view) => descriptors.tensor(view, acl::ACL_FLOAT4_E2M1),
        }
    }
}

impl Argument for Fractal {
    type Raw = *const c_void;
    const C_TYPE: &str = View::C_TYPE;

    fn to_raw(&self, descriptors: &mut Descriptors) -> Result<Self::Raw> {
        // As torch_npu stores a tensor of this shape: its last two axes become four.
        let storage = [1, self.0.shape[1] as i64, 1, self.0.shape[2] as i64 / 16, 16, 32];
        descriptors.stored_tensor(&self.0, acl::ACL_INT8, acl::ACL_FORMAT_FRACTAL_NZ, &storage)
    }
}

impl Argument for List {
    type Raw = *const c_void;
    const C_TYPE: &str = "aclTensorList*";

    fn to_raw(&self, descriptors: &mut Descriptors) -> Result<Self::Raw> {
        let (runtime, tensor) = (descriptors.runtime, self.0.to_raw(descriptors)?);
        // SAFETY: one live tensor, whose handle is copied.
        let list = unsafe { (runtime.create_list)(&tensor, 1) };
        if !list.is_null() {
            // Destroying a list destroys its tensors.
            descriptors.owned.pop();
        }
        descriptors.own("aclCreateTensorList", list, runtime.destroy_list)
    }
}

impl Argument for Scalar {
    type Raw = *const c_void;
    const C_TYPE: &str = "aclScalar*";

    fn to_raw(&self, descriptors: &mut Descriptors) -> Result<Self::Raw> {
        let runtime = descriptors.runtime;
        let (mut bits, dtype) = match *self {
            Self::Int(value) => (value as u64, DType::I64),
            Self::Float(value) => (value.to_bits(), DType::F64),
        };
        // SAFETY: eight bytes of that type, which are copied.
        let scalar = unsafe { (runtime.create_scalar)((&raw mut bits).cast(), data_type(dtype)) };
        descriptors.own("aclCreateScalar", scalar, runtime.destroy_scalar)
    }
}

impl Argument for Vec<i64> {
    type Raw = *const c_void;
    const C_TYPE: &str = "aclIntArray*";

    fn to_raw(&self, descriptors: &mut Descriptors) -> Result<Self::Raw> {
        let runtime = descriptors.runtime;
        // SAFETY: a list and its length; the values are copied.
        let list = unsafe { (runtime.create_ints)(self.as_ptr(), self.len() as u64) };
        descriptors.own("aclCreateIntArray", list, runtime.destroy_ints)
    }
}
