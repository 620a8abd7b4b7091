//! `norm_rope_cache`: norm, RoPE, Hadamard transform, quantise and store, each if it is asked for.

use super::rotary::{RotaryMode, Rotation, check_pairs};
use crate::cache::Given;
use crate::check::{absent, not_negative, shape_of};
use crate::{DType, Format, Layout, Output, OutputSpec, Parts, Result, Tensor, Write, ensure, invalid, limits};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub x: Tensor<'a>,
    pub cache: Output<'a>,
    pub slot_mapping: Option<Tensor<'a>>,
    pub cache_scale: Option<Output<'a>>,
    pub cache_rope: Option<Output<'a>>,
    pub cache_format: &'a str,
    pub gamma: Option<Tensor<'a>>,
    pub epsilon: f64,
    pub cos: Option<Tensor<'a>>,
    pub sin: Option<Tensor<'a>>,
    pub rotary_mode: &'a str,
    pub rope_first: bool,
    pub hadamard: bool,
    pub round_scale: bool,
    pub min_amax: f64,
}

#[derive(Debug, Clone, Copy)]
pub struct CacheWrite<'a> {
    pub args: Args<'a>,
    /// Without slots, one page that holds every token.
    pub cache: Parts<'a, Write>,
    pub format: Option<Format>,
    /// The rope of packed rows that `x` has no channels for. It gets zeros.
    pub unused_rope: Option<Output<'a>>,
    /// Its tables are `[T, N, channels that turn]`.
    pub rotation: Option<Rotation<'a>>,
}

impl<'a> Args<'a> {
    #[inline]
    pub fn check(mut self) -> Result<CacheWrite<'a>> {
        let x = &self.x;
        x.expect_dtype(DType::FLOATS)?;
        x.expect_rank(3, "[T, N, D]")?;
        x.expect_size(0, "token count", 0..=limits::TOKENS)?;
        x.expect_size(1, "head count", 1..=limits::HEADS)?;
        x.expect_size(2, "head size", 1..=limits::HEAD_SIZE)?;
        let size = x.size(2);
        if let Some(gamma) = &self.gamma {
            gamma.expect_dtype(DType::FLOATS)?;
            gamma.expect_rank(1, "[leading channels of x]")?;
            gamma
                .expect_size(0, "length", 1..=size)
                .map_err(|error| error.hint(format_args!("x has head size {size}")))?;
        }
        not_negative("epsilon", self.epsilon)?;
        ensure!(
            !self.hadamard || size.is_power_of_two(),
            "x has a head size of {size}, but it must be a power of two, as hadamard is true"
        );
        let format = Format::named("cache_format", self.cache_format, Format::ALL)?;
        let (cache, unused_rope) = self.check_cache(format)?;
        self.check_quantising(&cache, format)?;
        let mode = RotaryMode::named(self.rotary_mode)?;
        self.check_tables()?;
        self.drop_padding();
        let rotation = match (&self.cos, &self.sin) {
            (Some(cos), Some(sin)) if cos.size(1) > 0 => {
                let shape = self.x.shape().with(2, cos.size(1));
                let table = |table: &Tensor<'a>| table.unsqueeze(1).broadcast_to(&shape).expect("checked above");
                Some(Rotation { mode, tables: [table(cos), table(sin)] })
            }
            _ => None,
        };
        Ok(CacheWrite { args: self, cache, format, unused_rope, rotation })
    }

    /// The rows past the last slot are padding.
    fn drop_padding(&mut self) {
        let Some(slots) = self.slot_mapping.as_ref().filter(|slots| slots.size(0) < self.x.size(0)) else { return };
        for rows in [Some(&mut self.x), self.cos.as_mut(), self.sin.as_mut()].into_iter().flatten() {
            *rows = rows.narrow(0, 0..slots.size(0));
        }
    }

    fn check_tables(&self) -> Result<()> {
        let (x, Some(cos), Some(sin)) = (&self.x, &self.cos, &self.sin) else {
            return absent([&self.cos], "sin").and(absent([&self.sin], "cos"));
        };
        cos.expect_rank(2, "[T, channels that turn]")?;
        cos.expect_size_of(0, "token count", x)?;
        check_pairs(cos)?;
        cos.expect_size(1, "last size", 0..=x.size(2)).map_err(|error| error.hint(shape_of(x)))?;
        sin.expect_shape(cos.shape(), shape_of(cos))?;
        [cos, sin].iter().try_for_each(|table| table.expect_dtype(DType::FLOATS))
    }

    #[inline(always)]
    fn check_cache(&self, format: Option<Format>) -> Result<(Parts<'a, Write>, Option<Output<'a>>)> {
        let Self { x, cache, .. } = self;
        let (layout, slots) =
            if self.slot_mapping.is_some() { (Layout::PaBsnd, "given") } else { (Layout::Tnd, "missing") };
        layout.check_axes(cache, 0).map_err(|error| error.hint(format_args!("slot_mapping is {slots}")))?;
        match &self.slot_mapping {
            Some(slots) => {
                slots.expect_dtype(DType::INDICES)?;
                slots.expect_rank(1, "[T]")?;
                slots.expect_shape(&[x.size(0).min(slots.size(0))], shape_of(x))?;
            }
            None => cache.expect_size_of(0, "token count", x)?,
        }
        let (scale, format) = (("cache_scale", self.cache_scale), ("cache_format", format));
        let mut parts = Given { rows: cache, scale, rope: self.cache_rope, format }.check(layout, x, DType::FLOATS)?;
        let unused_rope = parts.rope.take_if(|_| format.1 == Some(Format::MlaFp8) && x.size(2) == parts.rows.size(3));
        cache.expect_size_for(cache.rank() - 2, "head count", x.size(1), shape_of(x))?;
        parts.rows.expect_size(3, "head size", 1..=limits::HEAD_SIZE)?;
        ensure!(
            parts.width() == x.size(2),
            "cache has rows of {} channels, with any in cache_rope, but must match the head size of x, {}",
            parts.width(),
            x.size(2)
        );
        Ok((parts, unused_rope))
    }

    fn check_quantising(&self, cache: &Parts<Write>, format: Option<Format>) -> Result<()> {
        let (min_amax, dtype) = (not_negative("min_amax", self.min_amax)?, cache.rows.dtype());
        let Some(scale) = &cache.scale else {
            ensure!(!self.round_scale, "round_scale is true, but cache has dtype {dtype}, which has no scale");
            ensure!(min_amax == 0.0, "min_amax is {}, but must be 0, as cache has dtype {dtype}", self.min_amax);
            return Ok(());
        };
        ensure!(
            self.round_scale || scale.dtype() != DType::E8M0,
            "round_scale is false, but must be true, as {} holds scales in e8m0, which are powers of two",
            format.map_or("cache_scale".into(), |format| format!("cache_format {format}"))
        );
        Ok(())
    }
}

impl CacheWrite<'_> {
    /// Reads and checks the slots.
    pub fn check_slots(&self) -> Result<()> {
        self.args.slot_mapping.as_ref().map_or(Ok(()), |slots| check_slots(slots, &self.cache.rows))
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        Vec::new()
    }
}

/// `cache` starts with the axes of blocks and of their rows.
pub(super) fn check_slots(slots: &Tensor, cache: &Output) -> Result<()> {
    let (entries, count) = (slots.line(0), cache.size(0) * cache.size(1));
    let Some(token) = entries.find_outside(0, -1..count as i64) else { return Ok(()) };
    let (name, slot) = (slots.name(), entries.int(0, token));
    Err(invalid!("{name}[{token}] is {slot}, but must be -1 or below the {count} slots of {}", cache.name()))
}
