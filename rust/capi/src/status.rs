//! Statuses, the calling thread's last messages, and the guard that no panic passes.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::LocalKey;

use mie_core::{Error, Result};

/// `MIE_OK` or one of the failures that follow it.
pub type mie_status = i32;

pub const MIE_OK: mie_status = 0;
/// The call is wrong on every backend.
pub const MIE_INVALID_ARGUMENT: mie_status = 1;
/// The call is well formed, but outside what this backend can run.
pub const MIE_UNSUPPORTED: mie_status = 2;
/// The backend's libraries, or one of their symbols, are missing.
pub const MIE_BACKEND_UNAVAILABLE: mie_status = 3;
/// Scratch or workspace memory could not be had. Later calls are unaffected.
pub const MIE_OUT_OF_MEMORY: mie_status = 4;
/// The vendor's runtime reported a failure.
pub const MIE_DEVICE_ERROR: mie_status = 5;
/// A fault in this library.
pub const MIE_INTERNAL_ERROR: mie_status = 6;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static LAST_WARNING: RefCell<Option<CString>> = const { RefCell::new(None) };
}

/// Keeps `text` for the calling thread and lends it to C. A thread that is shutting down gets an empty string.
pub(crate) fn lend(slot: &'static LocalKey<RefCell<CString>>, text: &str) -> *const c_char {
    let text = CString::new(text.replace('\0', " ")).unwrap_or_default();
    let pointer = text.as_ptr();
    slot.try_with(|slot| slot.replace(text)).map_or(c"".as_ptr(), |_| pointer)
}

fn panic_text(payload: &(dyn Any + Send)) -> &str {
    let owned = || payload.downcast_ref::<String>().map(String::as_str);
    payload.downcast_ref::<&str>().copied().or_else(owned).unwrap_or("panic")
}

/// Runs the body of a C function. `name` begins its error message.
pub(crate) fn guard(name: &str, body: impl FnOnce() -> Result<()>) -> mie_status {
    let error = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return MIE_OK,
        Ok(Err(error)) => error,
        Err(payload) => Error::Internal(panic_text(&*payload).into()),
    };
    lend(&LAST_ERROR, &format!("{name}: {error}"));
    match error {
        Error::InvalidArgument(_) => MIE_INVALID_ARGUMENT,
        Error::Unsupported(_) => MIE_UNSUPPORTED,
        Error::BackendUnavailable(_) => MIE_BACKEND_UNAVAILABLE,
        Error::OutOfMemory { .. } => MIE_OUT_OF_MEMORY,
        Error::Device(_) => MIE_DEVICE_ERROR,
        Error::Internal(_) => MIE_INTERNAL_ERROR,
    }
}

/// [`guard`] for a call of an operator, whose body may give a warning.
pub(crate) fn guard_operator(name: &str, body: impl FnOnce() -> Result<Option<String>>) -> mie_status {
    let mut text = None;
    let status = guard(name, || {
        text = body()?.and_then(|warning| CString::new(format!("{name}: {warning}")).ok());
        Ok(())
    });
    let _ = LAST_WARNING.try_with(|slot| slot.replace(text));
    status
}

/// Why the calling thread's last call of an operator was several times slower than it need be; its result is right.
/// Null if it was not, or if it failed. Valid until that thread's next call of an operator.
#[unsafe(no_mangle)]
pub extern "C" fn mie_last_warning() -> *const c_char {
    let text = LAST_WARNING.try_with(|text| text.borrow().as_deref().map(CStr::as_ptr));
    text.ok().flatten().unwrap_or(std::ptr::null())
}

/// The message of the calling thread's last failure, or "". Valid until that thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn mie_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
