//! The functions of `libascendcl` and `libnnopbase` that every launch needs.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};

use mie_core::{Device, Error, Output, Result, ensure};
use once_cell::sync::OnceCell;

use super::library::Library;
use super::{Status, acl};
use crate::chip::Chip;

pub(crate) struct Runtime {
    pub files: [String; 2],
    get_soc_name: acl::aclrtGetSocName,
    get_device: acl::aclrtGetDevice,
    get_recent_error: acl::aclGetRecentErrMsg,
    pub(super) create_tensor: acl::aclCreateTensor,
    pub(super) create_scalar: acl::aclCreateScalar,
    pub(super) create_ints: acl::aclCreateIntArray,
    pub(super) create_list: acl::aclCreateTensorList,
    pub(super) destroy_list: acl::aclDestroyTensorList,
    pub(super) destroy_tensor: acl::aclDestroyTensor,
    pub(super) destroy_scalar: acl::aclDestroyScalar,
    pub(super) destroy_ints: acl::aclDestroyIntArray,
    pub(super) keep_executor: acl::aclSetAclOpExecutorRepeatable,
    pub(super) destroy_executor: acl::aclDestroyAclOpExecutor,
}

/// # Safety
/// `Prototype` is the type of a pointer to the function called `name`.
unsafe fn function<Prototype>(library: &Library, name: &str) -> Result<Prototype> {
    let missing = || Error::BackendUnavailable(format!("{name} was not found in {}", library.path.display()));
    // SAFETY: both are function pointers, and the caller vouches for the prototype.
    Ok(unsafe { std::mem::transmute_copy(&library.symbol(name).ok_or_else(missing)?.function) })
}

/// # Safety
/// `pointer` is null, or a string that lasts as long as the result is used.
unsafe fn text<'a>(pointer: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller vouches for it.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy())
}

impl Runtime {
    /// Loads CANN on first use. A failure is not remembered.
    pub fn get() -> Result<&'static Self> {
        static RUNTIME: OnceCell<Runtime> = OnceCell::new();
        RUNTIME.get_or_try_init(Self::load)
    }

    fn load() -> Result<Self> {
        let open = |name| {
            Library::of_cann(name).map_err(|tried| Error::BackendUnavailable(format!("CANN was not found: {tried}")))
        };
        let (runtime, base) = (open("libascendcl.so")?, open("libnnopbase.so")?);
        // SAFETY: each field's type is the prototype in CANN's headers.
        unsafe {
            Ok(Self {
                files: [&runtime, &base].map(|library| library.path.display().to_string()),
                get_soc_name: function(&runtime, "aclrtGetSocName")?,
                get_device: function(&runtime, "aclrtGetDevice")?,
                get_recent_error: function(&runtime, "aclGetRecentErrMsg")?,
                create_tensor: function(&base, "aclCreateTensor")?,
                create_scalar: function(&base, "aclCreateScalar")?,
                create_ints: function(&base, "aclCreateIntArray")?,
                create_list: function(&base, "aclCreateTensorList")?,
                destroy_list: function(&base, "aclDestroyTensorList")?,
                destroy_tensor: function(&base, "aclDestroyTensor")?,
                destroy_scalar: function(&base, "aclDestroyScalar")?,
                destroy_ints: function(&base, "aclDestroyIntArray")?,
                keep_executor: function(&base, "aclSetAclOpExecutorRepeatable")?,
                destroy_executor: function(&base, "aclDestroyAclOpExecutor")?,
            })
        }
    }

    pub fn soc_name(&self) -> Option<Cow<'static, str>> {
        // SAFETY: the result is null or a string that the runtime keeps.
        unsafe { text((self.get_soc_name)()) }
    }

    pub fn chip(&self) -> Result<Chip> {
        Chip::from_soc_name(&self.soc_name().ok_or_else(|| self.failure("aclrtGetSocName", None))?)
    }

    /// A kernel runs on the calling thread's device, wherever its tensors are.
    pub fn expect_current(&self, tensor: &Output) -> Result<()> {
        let mut index = 0;
        // SAFETY: writes one integer.
        self.check("aclrtGetDevice", unsafe { (self.get_device)(&mut index) })?;
        let (device, current) = (tensor.device(), Device::Ascend(index));
        ensure!(device == current, "the tensors are on device {device}, but the calling thread's device is {current}");
        Ok(())
    }

    pub(super) fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.failure(function, Some(status))) }
    }

    /// Call this straight after the failure: the vendor's message is the thread's latest, and can be read once.
    pub(super) fn failure(&self, function: &str, status: Option<Status>) -> Error {
        // SAFETY: the result is null or a string that lasts until the next call, and it is copied before that.
        let message = unsafe { text((self.get_recent_error)()) };
        let status = status.map(|status| format!(" with status {status}")).unwrap_or_default();
        Error::Device(format!("{function} failed{status}: {}", message.as_deref().map_or("no message", str::trim)))
    }
}
