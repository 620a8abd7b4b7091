//! `npu_mla_process`: all that V3.2 does between a layer's input and its attention, on int8 weights.

use std::fmt;

use super::cache_write::check_slots;
use super::rotary::{RotaryMode, Rotation};
use crate::check::{named, shape_of};
use crate::{DType, Output, OutputSpec, Result, Tensor, ensure, invalid, limits};

/// Channels in a latent row, and in a rope.
pub const LATENT: usize = 512;
pub const ROPE: usize = 64;
/// The bytes of a row that lie together in NZ order.
pub const NZ_BYTES: usize = 32;
/// The vendor's kernel has this one, whatever it is told.
pub const EPSILON: f64 = 1e-6;

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub input: Tensor<'a>,
    pub gamma0: Tensor<'a>,
    pub beta0: Tensor<'a>,
    pub wdqkv: Tensor<'a>,
    pub descale0: Tensor<'a>,
    pub gamma1: Tensor<'a>,
    pub beta1: Tensor<'a>,
    pub wuq: Tensor<'a>,
    pub descale1: Tensor<'a>,
    pub gamma2: Tensor<'a>,
    pub cos: Tensor<'a>,
    pub sin: Tensor<'a>,
    pub wuk: Tensor<'a>,
    pub kv_cache: Output<'a>,
    pub kv_cache_rope: Output<'a>,
    pub slotmapping: Tensor<'a>,
    pub quant_scale0: Option<Tensor<'a>>,
    pub quant_offset0: Option<Tensor<'a>>,
    pub bias0: Option<Tensor<'a>>,
    pub quant_scale1: Option<Tensor<'a>>,
    pub quant_offset1: Option<Tensor<'a>>,
    pub bias1: Option<Tensor<'a>>,
    pub ctkv_scale: Option<Tensor<'a>>,
    pub q_nope_scale: Option<Tensor<'a>>,
    pub cache_mode_opt: &'a str,
    pub quant_mode_opt: &'a str,
}

/// With the vendor's numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheMode {
    Plain = 1,
    Int8Nz = 2,
    Nz = 3,
}

impl fmt::Display for CacheMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["krope_ctkv", "int8_nzcache", "nzcache"][*self as usize - 1])
    }
}

const PER_TENSOR: &str = "per_tensor_quant_asymm";
const PER_TOKEN: &str = "per_token_quant_symm";

/// A norm, a quantiser and an int8 product.
#[derive(Debug, Clone, Copy)]
pub struct Projection<'a> {
    pub gamma: Tensor<'a>,
    pub beta: Tensor<'a>,
    /// `[groups of columns, rows, columns in each]`. A plain matrix is one group.
    pub weight: Tensor<'a>,
    pub descale: Tensor<'a>,
    /// Without it, each token has a scale of its own.
    pub calibration: Option<Calibration<'a>>,
}

/// The server repeats the scale and the offset for every column, and the vendor's kernel reads the first of each.
#[derive(Debug, Clone, Copy)]
pub struct Calibration<'a> {
    pub scale: Tensor<'a>,
    pub offset: Tensor<'a>,
    pub bias: Tensor<'a>,
}

#[derive(Debug, Clone, Copy)]
pub struct MlaProcess<'a> {
    pub args: Args<'a>,
    pub cache_mode: CacheMode,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<MlaProcess<'a>> {
        let Self { input, gamma1, wuk, slotmapping: slots, .. } = &self;
        let modes = [CacheMode::Plain, CacheMode::Nz, CacheMode::Int8Nz];
        let cache_mode = named("cache_mode_opt", self.cache_mode_opt, &modes)?;
        let is_calibrated = named("quant_mode_opt", self.quant_mode_opt, &[PER_TENSOR, PER_TOKEN])? == PER_TENSOR;
        [input, &self.gamma0, &self.beta0, gamma1, &self.beta1, &self.gamma2, &self.cos, &self.sin, wuk]
            .into_iter()
            .try_for_each(|tensor| tensor.expect_dtype(DType::FLOATS))?;
        input.expect_rank(2, "[T, H]")?;
        input.expect_size(0, "token count", 0..=limits::TOKENS)?;
        input.expect_size(1, "hidden size", 1..=limits::INTEGER_DEPTH)?;
        gamma1.expect_rank(1, "[Q]")?;
        gamma1.expect_size(0, "length", 1..=limits::INTEGER_DEPTH)?;
        wuk.expect_rank(3, "[N, D, 512]")?;
        wuk.expect_size(0, "head count", 1..=limits::HEADS)?;
        wuk.expect_size(1, "head size", 1..=limits::HEAD_SIZE)?;
        wuk.expect_size(2, "last size", LATENT..=LATENT)?;
        let (tokens, hidden, rank) = (input.size(0), input.size(1), gamma1.size(0));
        [self.gamma0, self.beta0].iter().try_for_each(|vector| vector.expect_shape(&[hidden], shape_of(input)))?;
        self.beta1.expect_shape(&[rank], shape_of(gamma1))?;
        self.gamma2.expect_shape(&[LATENT], "a latent row")?;
        let (cos, sin) = (by_token(self.cos, input)?, by_token(self.sin, input)?);
        slots.expect_dtype(DType::INDICES)?;
        slots.expect_rank(1, "[T]")?;
        slots.expect_shape(&[tokens.min(slots.size(0))], shape_of(input))?;

        check_weight(&self.wdqkv, &self.descale0, [LATENT + ROPE + rank, hidden], [input, gamma1])?;
        check_weight(&self.wuq, &self.descale1, [wuk.size(0) * (wuk.size(1) + ROPE), rank], [wuk, gamma1])?;
        if is_calibrated {
            check_calibration(0, [self.quant_scale0, self.quant_offset0, self.bias0], &self.descale0, hidden)?;
            check_calibration(1, [self.quant_scale1, self.quant_offset1, self.bias1], &self.descale1, rank)?;
        }
        self.check_caches(cache_mode)?;
        // Without a scale, the rest of a calibration is not looked at.
        let [quant_scale0, quant_scale1] =
            [self.quant_scale0, self.quant_scale1].map(|scale| scale.filter(|_| is_calibrated));
        Ok(MlaProcess { args: Self { cos, sin, quant_scale0, quant_scale1, ..self }, cache_mode })
    }

    fn check_caches(&self, mode: CacheMode) -> Result<()> {
        let (Self { input, kv_cache: latent, kv_cache_rope: rope, .. }, is_plain) = (self, mode == CacheMode::Plain);
        let reason = fmt::from_fn(|f| write!(f, "cache_mode_opt {mode}"));
        latent.expect_rank(4, if is_plain { "[blocks, block size, 1, 512]" } else { "in NZ order" })?;
        let page_axis = if is_plain { 1 } else { 2 };
        latent.expect_size(page_axis, "block size", 1..=limits::TOKENS)?;
        rope.expect_dtype_of(input)?;
        if mode == CacheMode::Int8Nz {
            latent.expect_dtype(&[DType::I8])?;
            let scales = [("ctkv_scale", self.ctkv_scale, 1), ("q_nope_scale", self.q_nope_scale, self.wuk.size(0))];
            for (name, scale, length) in scales {
                let scale = scale.ok_or_else(|| invalid!("{name} is missing, but {reason} needs it"))?;
                scale.expect_dtype(DType::FLOATS)?;
                scale.expect_shape(&[length], format_args!("{reason} and {}", shape_of(&self.wuk)))?;
            }
        } else {
            latent.expect_dtype_of(input)?;
        }
        let (blocks, page) = (latent.size(0), latent.size(page_axis));
        [(latent, LATENT), (rope, ROPE)].into_iter().try_for_each(|(cache, width)| {
            let together = NZ_BYTES / cache.dtype().size();
            let shape = if is_plain { [blocks, page, 1, width] } else { [blocks, width / together, page, together] };
            cache.expect_shape(&shape, format_args!("{reason} and the blocks of kv_cache"))
        })
    }
}

/// A table as `[T, 64]`. The server's have further axes of one element.
fn by_token<'a>(table: Tensor<'a>, input: &Tensor) -> Result<Tensor<'a>> {
    let (mut rows, shape) = (table, [input.size(0), ROPE]);
    for axis in (0..table.rank().saturating_sub(1)).rev() {
        if rows.rank() > 2 && rows.size(axis) == 1 {
            rows = rows.select(axis, 0);
        }
    }
    if **rows.shape() == shape { Ok(rows) } else { table.expect_shape(&shape, shape_of(input)).map(|()| table) }
}

/// The sizes follow from `sources`.
fn check_weight(weight: &Tensor, descale: &Tensor, [rows, columns]: [usize; 2], sources: [&Tensor; 2]) -> Result<()> {
    weight.expect_dtype(&[DType::I8])?;
    let in_nz = columns.is_multiple_of(NZ_BYTES).then_some([1, columns / NZ_BYTES, rows, NZ_BYTES]);
    ensure!(
        **weight.shape() == [rows, columns] || in_nz.is_some_and(|shape| **weight.shape() == shape),
        "{} has shape {:?}, but must have [{rows}, {columns}]{} for {} and {}",
        weight.name(),
        weight.shape(),
        in_nz.map_or(String::new(), |shape| format!(", or {shape:?} in NZ order,")),
        shape_of(sources[0]),
        shape_of(sources[1])
    );
    descale.expect_dtype(&[DType::F32, DType::I64])?;
    descale.expect_shape(&[rows], shape_of(weight))
}

fn check_calibration(number: usize, given: [Option<Tensor>; 3], descale: &Tensor, columns: usize) -> Result<()> {
    let checked = |at: usize, name: &str, dtypes: &[DType]| {
        let missing = || invalid!("{name}{number} is missing, but quant_mode_opt {PER_TENSOR} needs it");
        given[at].ok_or_else(missing).and_then(|tensor| tensor.expect_dtype(dtypes).map(|()| tensor))
    };
    for repeated in [checked(0, "quant_scale", DType::FLOATS)?, checked(1, "quant_offset", &[DType::I8])?] {
        let (name, shape) = (repeated.name(), repeated.shape());
        ensure!(
            **shape == [1] || **shape == [columns],
            "{name} has shape {shape:?}, but must have [1], or [{columns}] to repeat it for every column"
        );
    }
    checked(2, "bias", &[DType::I32])?.expect_shape(descale.shape(), shape_of(descale))
}

impl<'a> MlaProcess<'a> {
    /// The one that gives the latent row, its rope and the queries' rank, and the one that gives the heads.
    pub fn projections(&self) -> [Projection<'a>; 2] {
        let a = &self.args;
        [
            ([a.gamma0, a.beta0, a.wdqkv, a.descale0], [a.quant_scale0, a.quant_offset0, a.bias0]),
            ([a.gamma1, a.beta1, a.wuq, a.descale1], [a.quant_scale1, a.quant_offset1, a.bias1]),
        ]
        .map(|([gamma, beta, weight, descale], [scale, offset, bias])| Projection {
            gamma,
            beta,
            weight: if weight.rank() == 2 { weight.unsqueeze(0) } else { weight.select(0, 0) },
            descale,
            calibration: scale.zip(offset).zip(bias).map(|((scale, offset), bias)| Calibration { scale, offset, bias }),
        })
    }

    pub fn rotation(&self) -> Rotation<'a> {
        Rotation { mode: RotaryMode::Half, tables: [self.args.cos, self.args.sin] }
    }

    /// Reads and checks the calibrations, and the slots of plain caches.
    pub fn check_contents(&self) -> Result<()> {
        let calibrations = self.projections().into_iter().filter_map(|projection| projection.calibration);
        for repeated in calibrations.flat_map(|given| [given.scale, given.offset]) {
            let (name, entries) = (repeated.name(), repeated.line(0));
            let (entry, first) = (|at| entries.float(0, at), entries.float(0, 0));
            if let Some(at) = (1..entries.columns()).find(|&at| entry(at).to_bits() != first.to_bits()) {
                return Err(invalid!("{name}[{at}] is {}, but must equal the first entry, {first}", entry(at)));
            }
        }
        check_slots(&self.args.slotmapping, &self.args.kv_cache)
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let Args { input, wuk, kv_cache, .. } = &self.args;
        vec![
            OutputSpec::new("q_nope", kv_cache.dtype(), &[input.size(0), wuk.size(0), LATENT]),
            OutputSpec::new("q_rope", input.dtype(), &[input.size(0), wuk.size(0), ROPE]),
        ]
    }
}
