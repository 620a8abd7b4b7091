//! `npu_rotary_mul`: rotary position embedding, `u * cos + t * sin`.

use std::fmt;

use crate::check::{named, shape_of};
use crate::{DType, OutputSpec, Result, Tensor, ensure, invalid, limits};

/// Which channels turn together. With `e`, `o` the even and odd ones, and `a`, `b` the two halves:
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RotaryMode {
    /// `u = x`, `t = (-b, a)`
    Half,
    /// `u = x`, and `t` alternates `-o` and `e`.
    Interleave,
    /// `u = (e, o)`, `t = (-o, e)`
    InterleaveHalf,
}

impl RotaryMode {
    pub(super) fn named(name: &str) -> Result<Self> {
        named("rotary_mode", name, &[Self::Half, Self::Interleave, Self::InterleaveHalf])
    }
}

impl fmt::Display for RotaryMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["half", "interleave", "interleave-half"][*self as usize])
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Rotation<'a> {
    pub mode: RotaryMode,
    /// Cosines and sines, with a row for each row that turns.
    pub tables: [Tensor<'a>; 2],
}

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub input: Tensor<'a>,
    pub r1: Tensor<'a>,
    pub r2: Tensor<'a>,
    pub rotary_mode: &'a str,
    pub rotate: Option<Tensor<'a>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Rotary<'a> {
    pub args: Args<'a>,
    pub rotation: Rotation<'a>,
}

/// The channels of the last axis turn in pairs.
pub(super) fn check_pairs(tensor: &Tensor) -> Result<()> {
    let (name, size) = (tensor.name(), tensor.last_size());
    tensor.expect_size(tensor.rank() - 1, "last size", 0..=limits::HEAD_SIZE)?;
    ensure!(size.is_multiple_of(2), "{name} has a last size of {size}, but it must be even, as channels turn in pairs");
    Ok(())
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Rotary<'a>> {
        let x = &self.input;
        x.expect_dtype(DType::FLOATS)?;
        ensure!(x.rank() > 0, "input has shape [], but must have at least 1 dimension");
        check_pairs(x)?;
        ensure!(
            self.rotate.is_none(),
            "rotate is given, but must not be: rotary_mode says which channels turn together"
        );
        let table = |table: Tensor<'a>| {
            table.expect_dtype(DType::FLOATS)?;
            table.broadcast_to(x.shape()).ok_or_else(|| {
                invalid!("{} has shape {:?}, but must broadcast to {}", table.name(), table.shape(), shape_of(x))
            })
        };
        let rotation =
            Rotation { mode: RotaryMode::named(self.rotary_mode)?, tables: [table(self.r1)?, table(self.r2)?] };
        Ok(Rotary { args: self, rotation })
    }
}

impl Rotary<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        vec![OutputSpec::new("out", self.args.input.dtype(), self.args.input.shape())]
    }
}
