//! The values and prototypes that we use from CANN's headers, under their C names.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_void};

/// `aclnnStatus` and `aclError`; 0 is success.
pub(crate) type Status = i32;
/// `aclOpExecutor*`
pub(crate) type Executor = *mut c_void;

pub const ACL_FLOAT: i32 = 0;
pub const ACL_FLOAT16: i32 = 1;
pub const ACL_INT8: i32 = 2;
pub const ACL_INT32: i32 = 3;
pub const ACL_UINT8: i32 = 4;
pub const ACL_INT64: i32 = 9;
pub const ACL_DOUBLE: i32 = 11;
pub const ACL_BOOL: i32 = 12;
pub const ACL_BF16: i32 = 27;
pub const ACL_FLOAT8_E4M3FN: i32 = 36;
pub const ACL_FLOAT8_E8M0: i32 = 37;
pub const ACL_FLOAT4_E2M1: i32 = 40;

pub const ACL_FORMAT_NCHW: i32 = 0;
pub const ACL_FORMAT_ND: i32 = 2;
pub const ACL_FORMAT_FRACTAL_NZ: i32 = 29;
pub const ACL_FORMAT_NCDHW: i32 = 30;
pub const ACL_FORMAT_NCL: i32 = 47;

pub const ACLNN_ERR_PARAM_INVALID: i32 = 161002;
pub const ACLNN_ERR_INNER_TILING_ERROR: i32 = 561002;

pub type aclrtGetSocName = unsafe extern "C" fn() -> *const c_char;
pub type aclrtGetDevice = unsafe extern "C" fn(device: *mut i32) -> Status;
pub type aclGetRecentErrMsg = unsafe extern "C" fn() -> *const c_char;

pub type aclCreateTensor = unsafe extern "C" fn(
    shape: *const i64,
    rank: u64,
    dtype: i32,
    strides: *const i64,
    offset: i64,
    format: i32,
    storage_shape: *const i64,
    storage_rank: u64,
    data: *mut c_void,
) -> *const c_void;
pub type aclCreateScalar = unsafe extern "C" fn(value: *mut c_void, dtype: i32) -> *const c_void;
pub type aclCreateIntArray = unsafe extern "C" fn(values: *const i64, count: u64) -> *const c_void;
pub type aclCreateTensorList = unsafe extern "C" fn(tensors: *const *const c_void, count: u64) -> *const c_void;
pub type aclDestroyTensorList = unsafe extern "C" fn(list: *const c_void) -> Status;
pub type aclDestroyTensor = unsafe extern "C" fn(tensor: *const c_void) -> Status;
pub type aclDestroyScalar = unsafe extern "C" fn(scalar: *const c_void) -> Status;
pub type aclDestroyIntArray = unsafe extern "C" fn(array: *const c_void) -> Status;
pub type aclSetAclOpExecutorRepeatable = unsafe extern "C" fn(executor: Executor) -> Status;
pub type aclDestroyAclOpExecutor = unsafe extern "C" fn(executor: Executor) -> Status;

/// The second call of every aclnn operator. The first calls are in `entry.rs`.
pub type SecondCall =
    unsafe extern "C" fn(workspace: *mut c_void, size: u64, executor: Executor, stream: *mut c_void) -> Status;
