//! Questions about the library and its backends.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use mie_core::{Device, Operator, Result, invalid};

use crate::sized::{check_pointer, text};
use crate::status::{guard, lend, mie_status};
use crate::tensor::mie_device;

/// The number in the soname. The ABI only grows, so it stays 1.
pub const MIE_ABI_VERSION: u32 = 1;

/// The library's version, as "major.minor.patch".
#[unsafe(no_mangle)]
pub extern "C" fn mie_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The `MIE_ABI_VERSION` of the loaded library.
#[unsafe(no_mangle)]
pub extern "C" fn mie_abi_version() -> u32 {
    MIE_ABI_VERSION
}

/// The instruction set that CPU kernels use, such as "avx2", or "" if `MIE_OPS_MAX_ISA` is invalid.
#[unsafe(no_mangle)]
pub extern "C" fn mie_cpu_isa() -> *const c_char {
    mie_cpu::selected_isa().map_or(c"", |isa| isa.c_name()).as_ptr()
}

/// The name of operator number `index`, or null past the last.
#[unsafe(no_mangle)]
pub extern "C" fn mie_operator_name(index: usize) -> *const c_char {
    Operator::ALL.get(index).map_or(std::ptr::null(), |operator| operator.c_name().as_ptr())
}

thread_local! {
    static DETAIL: RefCell<CString> = RefCell::default();
}

unsafe fn answer(device_type: i32, detail: *mut *const c_char, ascend: impl FnOnce() -> Result<String>) -> Result<()> {
    let answer = match (mie_device { device_type, device_id: 0 }).checked("the backend")? {
        Device::Meta => "shapes only".into(),
        Device::Cpu => mie_cpu::selected_isa()?.name().into(),
        Device::Ascend(_) => ascend()?,
    };
    if !detail.is_null() {
        check_pointer("detail", detail)?;
        // SAFETY: checked just above.
        unsafe { detail.write(lend(&DETAIL, &answer)) };
    }
    Ok(())
}

/// Whether a backend can run the named operator; if not, `mie_last_error` says why. On success `detail`, unless null,
/// receives the instruction set, or the vendor's entry point and file, valid until this thread's next query.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_operator_support(
    name: *const c_char,
    device_type: i32,
    detail: *mut *const c_char,
) -> mie_status {
    // SAFETY: the crate's contract.
    let name = unsafe { text(name) };
    guard(&name, || {
        let operator = Operator::from_name(&name).ok_or_else(|| invalid!("there is no operator named '{name}'"))?;
        // SAFETY: the crate's contract.
        unsafe { answer(device_type, detail, || mie_ascend::support(operator)) }
    })
}

/// Like `mie_operator_support` for a backend as a whole. For Ascend, `detail` lists the chip and the CANN files found.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_backend_support(device_type: i32, detail: *mut *const c_char) -> mie_status {
    // SAFETY: the crate's contract.
    guard("mie_backend_support", || unsafe { answer(device_type, detail, mie_ascend::describe) })
}
