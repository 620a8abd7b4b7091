//! Reads the fields of an argument struct, and keeps track of the memory that they point to.

use std::ffi::{CStr, c_char};
use std::ops::Range;

use mie_core::{Device, Layout, Output, OutputSpec, Result, Tensor, ensure, invalid, limits};

use crate::sized::{array, check_pointer};
use crate::tensor::{MIE_UNSET, mie_tensor};

/// Whoever holds one has promised that the pointers it is given are valid.
pub(crate) struct Reader<'a> {
    pub operator: &'static str,
    sizes_only: bool,
    /// Of the first tensor, and its name.
    device: Option<(Device, &'static str)>,
    /// Only for a call that runs.
    inputs: Vec<Input<'a>>,
    written: Vec<Output<'a>>,
}

struct Input<'a> {
    name: &'static str,
    given: &'a mie_tensor,
    addresses: Range<usize>,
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
    *const mie_tensor => Tensor<'a>: |tensor, name, reader| reader.input(name, tensor);
    *const mie_tensor => Option<Tensor<'a>>: |tensor, name, reader| {
        if tensor.is_null() { Ok(None) } else { reader.input(name, tensor).map(Some) }
    };
    *mut mie_tensor => Output<'a>: |tensor, name, reader| {
        let written: Output = reader.view(name, tensor)?;
        let strides = written.strides();
        ensure!(!written.may_overlap_itself(), "{name} has strides {strides:?}, but is written and must not overlap itself");
        if !reader.sizes_only {
            reader.written.push(written);
        }
        Ok(written)
    };
    *mut mie_tensor => Option<Output<'a>>: |tensor, name, reader| {
        if tensor.is_null() { Ok(None) } else { Read::read(tensor, name, reader).map(Some) }
    };
}

impl<'a> Reader<'a> {
    /// With `sizes_only`, no data pointer is looked at.
    ///
    /// # Safety
    /// Every field that is read with it, and every output that it is given, obeys the crate's contract for `'a`.
    pub unsafe fn new(operator: &'static str, sizes_only: bool) -> Self {
        let inputs = Vec::with_capacity(if sizes_only { 0 } else { 16 });
        Self { operator, sizes_only, device: None, inputs, written: Vec::new() }
    }

    /// Each input's name, dtype and shape.
    pub fn shapes(&self) -> String {
        // SAFETY: promised to `Reader::new`.
        let views = self.inputs.iter().flat_map(|input| unsafe { input.given.view(input.name, true) });
        views.map(|view: Tensor| view.to_string()).collect::<Vec<_>>().join(" ")
    }

    /// The name of the first input whose span meets `addresses`.
    fn input_at(&self, addresses: &Range<usize>) -> Option<&'static str> {
        self.inputs.iter().find(|input| meet(&input.addresses, addresses)).map(|input| input.name)
    }

    /// Inlined with all below it, since each return would copy the view.
    #[inline(always)]
    fn input(&mut self, name: &'static str, tensor: *const mie_tensor) -> Result<Tensor<'a>> {
        let input: Result<Tensor> = self.view(name, tensor);
        if let Ok(input) = &input
            && !self.sizes_only
        {
            // SAFETY: it has just been read.
            self.inputs.push(Input { name, given: unsafe { &*tensor }, addresses: input.address_range() });
        }
        input
    }

    #[inline(always)]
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
            all.push(self.view(name, tensor)?);
            let (output, earlier) = all.split_last().expect("pushed above");
            output.expect_dtype(&[*dtype])?;
            output.expect_shape(shape, "these arguments")?;
            ensure!(output.is_contiguous(), "{name} has strides {:?}, but must be contiguous", output.strides());
            let ours = output.address_range();
            let twin = earlier.iter().chain(&self.written).find(|other| meet(&other.address_range(), &ours));
            if let Some(other) = self.input_at(&ours).or(twin.map(Output::name)) {
                return Err(invalid!("{name} overlaps {other}, but an output must have memory of its own"));
            }
        }
        for written in &self.written {
            // Written arguments may interleave in one buffer.
            let twin = all.iter().find(|other| other.may_overlap(written));
            if let Some(other) = self.input_at(&written.address_range()).or(twin.map(Output::name)) {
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

fn meet(first: &Range<usize>, second: &Range<usize>) -> bool {
    first.start < second.end && second.start < first.end
}
