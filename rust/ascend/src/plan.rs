//! A plan, and the steps that bring the caller's tensors into the form that a vendor kernel takes.

use mie_core::{DType, Result, Tensor};

use crate::entry::{Entry, Launch, Scalar};
use crate::guess::{Guess, Guesses};
use crate::refusal::limit;
use crate::target::Target;
use crate::view::{Storage, View};

/// What torch_npu's allocator guarantees, and so what the vendor's kernels are used to.
const SCRATCH_ALIGNMENT: usize = 512;

/// Launches in stream order.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Plan {
    pub launches: Vec<Launch>,
    /// Device memory for tensors that pass between launches.
    pub scratch_bytes: usize,
    /// The guesses on which the plan depends.
    pub guessed: Guesses,
}

impl Plan {
    /// The entry point that does the operator's own work, if there is any to do.
    pub fn kernel(&self) -> Option<Entry> {
        self.launches.iter().map(Launch::entry).rfind(|entry| !entry.is_elementwise())
    }

    pub fn push(&mut self, launch: Launch) {
        self.launches.push(launch);
    }

    pub fn guess(&mut self, target: &Target, guess: Guess) -> bool {
        self.guessed = self.guessed.with(guess);
        target.guesses.has(guess)
    }

    /// What a metadata call hands to its kernel. Each release takes exactly one of two sizes; there is room for either.
    pub fn metadata(&mut self, target: &Target, is_large: Guess) -> View {
        let large = self.scratch(DType::I32, &[2048]);
        if self.guess(target, is_large) { large } else { large.first(0, 1024) }
    }

    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> View {
        let view = View::contiguous(Storage::Scratch(self.scratch_bytes), dtype, shape);
        let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        let padded = bytes.div_ceil(SCRATCH_ALIGNMENT).saturating_mul(SCRATCH_ALIGNMENT);
        self.scratch_bytes = self.scratch_bytes.saturating_add(padded);
        view
    }

    pub fn zero(&mut self, targets: &[View]) {
        self.launches.extend(targets.iter().filter(|target| !target.is_empty()).map(|&target| Launch::Zero { target }));
    }

    pub fn fill(&mut self, target: View, value: Scalar) {
        if !target.is_empty() {
            self.push(Launch::Fill { target, value });
        }
    }

    /// `mask` broadcasts to `target`.
    pub fn fill_where(&mut self, target: View, mask: View, value: Scalar) {
        if !target.is_empty() {
            self.push(Launch::FillWhere { target, mask, value });
        }
    }

    /// New scratch memory, and the launch that writes it.
    pub fn result(&mut self, dtype: DType, shape: &[usize], launch: impl FnOnce(View) -> Launch) -> View {
        let target = self.scratch(dtype, shape);
        self.push(launch(target));
        target
    }

    /// `first + times * second`, where `second` broadcasts to `first`.
    pub fn add(&mut self, first: View, times: i64, second: View) -> View {
        let second_times = Scalar::Int(times);
        self.result(first.dtype, &first.shape, |target| Launch::Add { first, second, second_times, target })
    }

    /// Rounds down.
    pub fn divide(&mut self, source: View, divisor: i64) -> View {
        let divisor = Scalar::Int(divisor);
        self.result(source.dtype, &source.shape, |target| Launch::Quotient { source, divisor, target })
    }

    /// Writes `start`, `start + 1` and so on into a vector.
    pub fn count_into(&mut self, target: View, start: usize) {
        let [start, end] = [start, start + target.shape[0]].map(|bound| Scalar::Int(bound as i64));
        self.push(Launch::Count { start, end, target });
    }

    pub fn counting(&mut self, dtype: DType, start: usize, length: usize) -> View {
        let target = self.scratch(dtype, &[length]);
        self.count_into(target, start);
        target
    }

    /// Whether a flag is set along the last axis, which becomes 1.
    pub fn any(&mut self, source: View) -> View {
        let shape = source.shape.with(source.shape.len() - 1, 1);
        self.result(DType::Bool, &shape, |target| Launch::Any { source, target })
    }

    pub fn zeros(&mut self, dtype: DType, shape: &[usize]) -> View {
        let view = self.scratch(dtype, shape);
        self.zero(&[view]);
        view
    }

    pub fn filled(&mut self, dtype: DType, shape: &[usize], value: i64) -> View {
        let view = self.scratch(dtype, shape);
        self.fill(view, Scalar::Int(value));
        view
    }

    /// Between views of one shape, with any strides and dtypes.
    pub fn copy(&mut self, source: View, target: View) {
        let is_cast = source.dtype != target.dtype && target.offset == 0 && target.is_contiguous();
        self.push(if is_cast {
            Launch::Cast { source, dtype: target.dtype, target }
        } else {
            Launch::Copy { target, source }
        });
    }

    /// `tensor` as a contiguous view of `dtype`, copied only if it is not one already.
    pub fn convert(&mut self, tensor: &Tensor, dtype: DType) -> Result<View> {
        Ok(self.stage(strided(tensor)?, dtype))
    }

    pub fn contiguous(&mut self, tensor: &Tensor) -> Result<View> {
        self.convert(tensor, tensor.dtype())
    }

    pub fn convert_optional(&mut self, tensor: Option<Tensor>, dtype: DType) -> Result<Option<View>> {
        tensor.map(|tensor| self.convert(&tensor, dtype)).transpose()
    }

    /// A block mask as int8. Only whether a byte is zero counts, so bool and uint8 need no cast.
    pub fn flags(&mut self, tensor: &Tensor) -> Result<View> {
        Ok(self.stage(View { dtype: DType::I8, ..strided(tensor)? }, DType::I8))
    }

    /// `source` as a contiguous view of `dtype`, with `axis` extended to `size` by `filler`.
    pub fn pad(&mut self, source: View, dtype: DType, (axis, size): (usize, usize), filler: i64) -> View {
        if source.shape[axis] == size {
            return self.stage(source, dtype);
        }
        let padded = self.filled(dtype, &source.shape.with(axis, size), filler);
        self.copy(source, padded.first(axis, source.shape[axis]));
        padded
    }

    /// `source` as a contiguous view of `dtype`, copied only if it is not one already.
    pub fn stage(&mut self, source: View, dtype: DType) -> View {
        if source.is_empty() || (source.is_contiguous() && source.dtype == dtype) {
            return View { dtype, ..source };
        }
        let staged = self.scratch(dtype, &source.shape);
        self.copy(source, staged);
        staged
    }
}

/// A cache that is never copied, as it is written or quantised. Some kernels take `padded_pages`: any stride on axis 0.
pub(crate) fn in_place<Access: Copy>(cache: &Tensor<Access>, padded_pages: bool) -> Result<View> {
    let (name, strides, page) = (cache.name(), cache.strides(), cache.narrow(0, 0..cache.size(0).min(1)));
    limit!(
        cache.is_contiguous() || (padded_pages && page.is_contiguous() && strides[0] > 0),
        "{name} has strides {strides:?}, but Ascend needs {} to be contiguous",
        if padded_pages { "each page" } else { "this cache" }
    );
    Ok(View::of(cache))
}

/// `tensor` where it lies, for a kernel that takes strides.
pub(crate) fn strided(tensor: &Tensor) -> Result<View> {
    let view = View::of(tensor);
    let (name, strides) = (tensor.name(), tensor.strides());
    limit!(
        view.strides.iter().all(|&stride| stride >= 0),
        "{name} has strides {strides:?}, but Ascend takes no negative ones"
    );
    Ok(view)
}
