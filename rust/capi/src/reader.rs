//! Reads the fields of an argument struct, and keeps track of the memory that they point to.

use std::ffi::{CStr, c_char};

use mie_core::{Device, Layout, Output, OutputSpec, Result, Tensor, ensure, invalid, limits};

use crate::sized::{array, check_pointer};
use crate::tensor::{MIE_UNSET, mie_tensor};

/// Whoever holds one has promised that the pointers it is given are valid.
pub(crate) struct Reader<'a> {
    pub operator: &'static str,
    sizes_only: bool,
    /// Of the first tensor, and its name.
    device: Option<(Device, &'static str)>,
    pub inputs: Vec<Tensor<'a>>,
    written: Vec<Output<'a>>,
}

/// A field as C holds it. `T`, the type of the core's argument, says how it is read.
pub(crate) trait Read<'a, T> {
    fn read(self, name: &'static str, reader: &mut Reader<'a>) -> Result<T>;
}

macro_rules! fields {
    ($($c:ty => $core:ty: |$value:pat_param, $name:pat_param, $reader:pat_param| $read:expr;)+) => {$(
        impl<'a> Read<'a, $core> for $c {
            fn read(self, $name: &'static str, $reader: &mut Reader<'a>) -> Result<$core> {
                let $value = self;
                $read
            }
        }
    )+};
}

fields! {
    i64 => i64: |value, _, _| Ok(value);
    f64 => f64: |value, _, _| Ok(value);
    i64 => Layout: |value, name, reader| {
        let known = usize::try_from(value).ok().and_then(|index| Layout::ALL.get(index));
        known.copied().ok_or_else(|| Layout::unknown(reader.operator, name, value).hint("each has a MIE_LAYOUT_ value"))
    };
    i64 => bool: |value, name, _| {
        ensure!(matches!(value, 0 | 1), "{name} is {value}, but must be 0 or 1");
        Ok(value == 1)
    };
    i64 => Option<bool>: |value, name, _| {
        ensure!(matches!(value, 0 | 1 | MIE_UNSET), "{name} is {value}, but must be 0, 1 or MIE_UNSET");
        Ok((value != MIE_UNSET).then_some(value == 1))
    };
    *const c_char => &'a str: |text, name, _| {
        // SAFETY: promised to `Reader::new`.
        let text = if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } };
        text.to_str().map_err(|_| invalid!("{name} is {text:?}, but must be UTF-8"))
    };
    (*const i64, usize) => &'a [i64]: |(first, count), name, _| {
        ensure!(count <= limits::SEQUENCES, "{name} has {count} entries, but the limit is {}", limits::SEQUENCES);
        // SAFETY: promised to `Reader::new`.
        unsafe { array(name, first, count) }
    };
    (*const i64, usize) => Option<&'a [i64]>: |list @ (first, count), name, reader| {
        (!first.is_null() || count != 0).then(|| Read::read(list, name, reader)).transpose()
    };
    *const mie_tensor => Tensor<'a>: |tensor, name, reader| {
        reader.view(name, tensor).inspect(|&input| reader.inputs.push(input))
    };
    *const mie_tensor => Option<Tensor<'a>>: |tensor, name, reader| {
        (!tensor.is_null()).then(|| Read::read(tensor, name, reader)).transpose()
    };
    *mut mie_tensor => Output<'a>: |tensor, name, reader| {
        let written: Output = reader.view(name, tensor)?;
        let strides = written.strides();
        ensure!(!written.may_overlap_itself(), "{name} has strides {strides:?}, but is written and must not overlap itself");
        reader.written.push(written);
        Ok(written)
    };
    *mut mie_tensor => Option<Output<'a>>: |tensor, name, reader| {
        (!tensor.is_null()).then(|| Read::read(tensor, name, reader)).transpose()
    };
}

impl<'a> Reader<'a> {
    /// With `sizes_only`, no data pointer is looked at.
    ///
    /// # Safety
    /// Every field that is read with it, and every output that it is given, obeys the crate's contract for `'a`.
    pub unsafe fn new(operator: &'static str, sizes_only: bool) -> Self {
        Self { operator, sizes_only, device: None, inputs: Vec::with_capacity(10), written: Vec::new() }
    }

    fn view<Access: Copy>(&mut self, name: &'static str, tensor: *const mie_tensor) -> Result<Tensor<'a, Access>> {
        check_pointer(name, tensor)?;
        // SAFETY: checked just above, and valid as promised to `Reader::new`.
        let tensor = unsafe { &*tensor };
        let device = tensor.device.checked(name)?;
        let (first, first_name) = *self.device.get_or_insert((device, name));
        ensure!(device == first, "{name} is on device {device}, but must be on {first} like {first_name}");
        // SAFETY: promised to `Reader::new`.
        unsafe { tensor.view(name, self.sizes_only) }
    }

    /// All that a call writes: the caller's outputs, checked against their specs, and then the written arguments.
    pub fn destinations(&mut self, specs: &[OutputSpec], outputs: &[mie_tensor]) -> Result<Vec<Output<'a>>> {
        let mut all: Vec<Output> = Vec::with_capacity(specs.len() + self.written.len());
        for (OutputSpec { name, dtype, shape }, tensor) in specs.iter().zip(outputs) {
            let output: Output = self.view(name, tensor)?;
            output.expect_dtype(&[*dtype])?;
            output.expect_shape(shape, "these arguments")?;
            ensure!(output.is_contiguous(), "{name} has strides {:?}, but must be contiguous", output.strides());
            if let Some(other) =
                meeting(&output, &self.inputs).or(meeting(&output, &all)).or(meeting(&output, &self.written))
            {
                return Err(invalid!("{name} overlaps {other}, but an output must have memory of its own"));
            }
            all.push(output);
        }
        for written in &self.written {
            // Written arguments may interleave in one buffer.
            let twin = all.iter().find(|other| other.may_overlap(written));
            if let Some(other) = meeting(written, &self.inputs).or(twin.map(Output::name)) {
                return Err(invalid!(
                    "{} overlaps {other}, but is written and must have memory of its own",
                    written.name()
                ));
            }
            all.push(*written);
        }
        Ok(all)
    }
}

/// The name of the first of `others` whose span of addresses meets that of `tensor`.
fn meeting<Access: Copy>(tensor: &Output, others: &[Tensor<Access>]) -> Option<&'static str> {
    let ours = tensor.address_range();
    let meets = |theirs: std::ops::Range<usize>| ours.start < theirs.end && theirs.start < ours.end;
    others.iter().find(|other| meets(other.address_range())).map(Tensor::name)
}
