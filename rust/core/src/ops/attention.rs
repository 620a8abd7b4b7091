//! `attention`: PyTorch's scaled dot-product attention, without dropout.

use crate::check::{finite, grouped_heads, shape_of};
use crate::{DType, Layout, OutputSpec, Result, Shape, Tensor, ensure, invalid, limits};

/// An integer mask is refused: libraries disagree on what its 1 means.
const MASKS: &[DType] = &[DType::Bf16, DType::F16, DType::F32, DType::Bool];

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub value: Tensor<'a>,
    pub attn_mask: Option<Tensor<'a>>,
    pub is_causal: bool,
    pub scale: Option<f64>,
    pub unrounded: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Attention<'a> {
    pub args: Args<'a>,
    /// Queries, keys and values as `[items, tokens, heads, size]`, with the queries' items.
    pub views: [Tensor<'a>; 3],
    /// Broadcast to `[B, N, S, Sk]`.
    pub mask: Option<Tensor<'a>>,
    pub scale: f32,
}

/// A mask of one of `dtypes`, in the shape of the scores.
pub(super) fn broadcast_mask<'a>(mask: Tensor<'a>, dtypes: &[DType], scores: &Shape) -> Result<Tensor<'a>> {
    mask.expect_dtype(dtypes)?;
    let (name, shape) = (mask.name(), mask.shape());
    mask.broadcast_to(scores).ok_or_else(|| {
        invalid!("{name} has shape {shape:?}, but must broadcast to {scores:?}, the scores of query and key")
    })
}

impl<'a> Args<'a> {
    #[inline]
    pub fn check(self) -> Result<Attention<'a>> {
        let Self { query, key, value, .. } = &self;
        let view = |tensor: &Tensor<'a>| Layout::Bnsd.checked_view(*tensor, 1);
        let mut views = [view(query)?, view(key)?, view(value)?];
        query.expect_dtype(DType::FLOATS)?;
        key.expect_dtype_of(query)?;
        value.expect_dtype_of(query)?;
        grouped_heads(&views[0], &views[1])?;
        value.expect_size(3, "head size", 1..=limits::HEAD_SIZE)?;
        value.expect_shape(&key.shape().with(3, value.size(3)), shape_of(key))?;
        let (items, given) = (query.size(0), key.size(0));
        ensure!(
            given == items || given == 1,
            "key has a batch size of {given}, but must have 1 or the {items} of query"
        );
        for view in views[1..].iter_mut().filter(|_| given != items) {
            let (name, shape) = (view.name(), view.shape().with(0, items));
            *view = view
                .broadcast_to(&shape)
                .ok_or_else(|| invalid!("{name} would have too many elements as {shape:?}"))?;
        }
        let mask = match self.attn_mask {
            Some(mask) => Some(broadcast_mask(mask, MASKS, &query.shape().with(3, key.size(2)))?),
            None => None,
        };
        let scale = finite("scale", self.scale.unwrap_or_else(|| (query.size(3) as f64).powf(-0.5)))?;
        Ok(Attention { args: self, views, mask, scale })
    }
}

impl Attention<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let (query, shape) = (&self.args.query, self.args.query.shape().with(3, self.args.value.size(3)));
        // A large maximum would swallow the logarithm of the sum.
        let (dtype, terms) = if self.args.unrounded { (DType::F32, &[2][..]) } else { (query.dtype(), &[][..]) };
        let lse: Shape = shape[..3].iter().chain(terms).copied().collect();
        vec![OutputSpec::new("out", dtype, &shape), OutputSpec::new("lse", DType::F32, &lse)]
    }
}
