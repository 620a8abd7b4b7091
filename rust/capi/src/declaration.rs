//! What `operators!` records of each operator. The header, the PyTorch schemas and the tests' calls are made from it.

use std::ffi::{CStr, c_void};

use crate::ops::FAMILIES;
use crate::{mie_context, mie_output_spec, mie_status, mie_tensor};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Tensor,
    /// A tensor that the call writes.
    Written,
    /// A choice among a few values, for each of which PyTorch may compile anew.
    Int,
    /// An integer that may be symbolic in PyTorch.
    Size,
    /// A list of those: a pointer, and a count in the next field.
    Sizes,
    /// 0 or 1, or `MIE_UNSET` if it is optional.
    Flag,
    /// Whether the next field is set. PyTorch has None for that.
    Presence,
    Float,
    /// A `MIE_LAYOUT_` value, or in PyTorch its name.
    Layout,
    Text,
    /// The arguments of a forward call. PyTorch lists them one by one.
    Forward,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value {
    Int(i64),
    Float(f64),
    Text(&'static CStr),
}

/// How a schema differs from the struct, to match a vendor's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Torch {
    /// Only C has the default.
    Required,
    /// This argument and all later ones go by keyword.
    Keywords,
    /// Its type, name and default are these.
    Spelt(&'static str),
    /// It comes before the argument of this name.
    Before(&'static str),
    /// An optional tensor of this name follows it, and is not read.
    ThenUnread(&'static str),
    /// On an NPU, this weight may be in torch_npu's NZ format.
    Fractal,
    /// The vendor returns this written tensor, which no compiler lets a kernel do. So the kernel is a private operator,
    /// and the Python package defines the public one over it.
    Returned,
}

#[derive(Debug, Clone, Copy)]
pub struct Field {
    pub name: &'static str,
    /// The lines of its doc comment.
    pub about: &'static [&'static str],
    pub kind: Kind,
    pub is_optional: bool,
    /// Without one, C has zero.
    pub default: Option<Value>,
    pub offset: usize,
    /// The struct that a forward's arguments are in.
    pub pointee: &'static str,
    pub torch: &'static [Torch],
}

impl Field {
    pub(crate) const fn new(name: &'static str, kind: Kind, offset: usize) -> Self {
        Self { name, about: &[], kind, is_optional: false, default: None, offset, pointee: "", torch: &[] }
    }

    /// The offset of the next field.
    pub fn end(&self) -> usize {
        self.offset + if self.kind == Kind::Sizes { 16 } else { 8 }
    }
}

#[derive(Debug)]
pub struct Declaration {
    pub name: &'static str,
    /// The name in C++, where it is not `name` in camel case.
    pub alias: &'static str,
    /// The lines of its doc comment.
    pub about: &'static [&'static str],
    pub outputs: usize,
    pub struct_name: &'static str,
    pub struct_size: usize,
    pub fields: &'static [Field],
    /// The three C functions, with an untyped pointer to the struct.
    pub init: unsafe fn(*mut c_void, usize) -> mie_status,
    pub describe: unsafe fn(*const c_void, *mut mie_output_spec, usize) -> mie_status,
    pub run: unsafe fn(*const mie_context, *const c_void, *const mie_tensor, usize) -> mie_status,
}

impl Declaration {
    /// Inline, like `named`, so that the C library holds none of this.
    #[inline]
    pub fn all() -> impl Iterator<Item = &'static Self> {
        FAMILIES.into_iter().flatten()
    }

    #[inline]
    pub fn named(name: &str) -> &'static Self {
        Self::all().find(|declared| declared.name == name).unwrap_or_else(|| panic!("there is no operator {name}"))
    }

    /// The operator whose arguments this one's struct points to.
    #[inline]
    pub fn forward(&self) -> Option<&'static Self> {
        let pointer = self.fields.iter().find(|field| field.kind == Kind::Forward)?;
        Self::all().find(|declared| declared.struct_name == pointer.pointee)
    }
}

/// An argument struct.
///
/// # Safety
/// The type is laid out as the functions of `OPERATOR` expect.
pub unsafe trait Declared: Copy + 'static {
    /// The first that takes it.
    const OPERATOR: &str;
}
