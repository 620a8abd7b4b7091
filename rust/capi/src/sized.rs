//! Structs that begin with their own size, so that they can grow without breaking compiled callers.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use mie_core::{Result, ensure};

/// Bytes in every field of such a struct.
const FIELD: usize = 8;

/// # Safety
/// The type is `repr(C)`, begins with its size, and has only 8-byte fields for which any bits, zero too, are valid.
pub(crate) unsafe trait Growable: Copy {
    /// Sets the defaults that are not zero.
    fn set_defaults(&mut self) {}

    fn defaults() -> Self {
        // SAFETY: zero is valid for every field.
        let mut defaults: Self = unsafe { std::mem::zeroed() };
        defaults.set_defaults();
        defaults
    }
}

pub(crate) fn check_pointer<T>(name: &str, pointer: *const T) -> Result<()> {
    ensure!(!pointer.is_null(), "{name} is null, but is required");
    ensure!(pointer.is_aligned(), "{name} is at {pointer:p}, but must be aligned to {} bytes", align_of::<T>());
    Ok(())
}

fn check_size<T>(name: &str, size: usize) -> Result<()> {
    let known = size_of::<T>();
    ensure!(size <= known, "{name} has struct_size {size}, but this version of the library knows only {known} bytes");
    ensure!(
        size >= FIELD && size.is_multiple_of(FIELD),
        "{name} has struct_size {size}, but must have a positive multiple of {FIELD}; call its init function first"
    );
    Ok(())
}

/// Copies the caller's struct, with defaults for the fields that it lacks.
pub(crate) unsafe fn read<T: Growable>(name: &str, source: *const T) -> Result<T> {
    check_pointer(name, source)?;
    // SAFETY: the struct begins with its size.
    let size = unsafe { source.cast::<usize>().read() };
    check_size::<T>(name, size)?;
    let mut value = T::defaults();
    // SAFETY: the caller's struct has `size` bytes, which are whole fields of `T`.
    unsafe { ptr::copy_nonoverlapping(source.cast::<u8>(), (&raw mut value).cast(), size) };
    Ok(value)
}

/// Writes the first `size` bytes of the defaults.
pub(crate) unsafe fn init<T: Growable>(name: &str, target: *mut T, size: usize) -> Result<()> {
    check_pointer(name, target)?;
    check_size::<T>(name, size)?;
    let defaults = T::defaults();
    // SAFETY: the caller's struct has `size` bytes, no more than `T` has, and begins with its size.
    unsafe {
        ptr::copy_nonoverlapping((&raw const defaults).cast::<u8>(), target.cast(), size);
        target.cast::<usize>().write(size);
    }
    Ok(())
}

/// The caller's array. The pointer of an empty one is not looked at.
pub(crate) unsafe fn array<'a, T>(name: &str, first: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_pointer(name, first)?;
    // SAFETY: the caller has `count` elements there.
    Ok(unsafe { slice::from_raw_parts(first, count) })
}

pub(crate) unsafe fn text<'a>(pointer: *const c_char) -> std::borrow::Cow<'a, str> {
    // SAFETY: a non-null string ends in a NUL.
    if pointer.is_null() { "".into() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy() }
}
