//! `attention`: PyTorch's scaled dot-product attention, without dropout.

use crate::check::{finite, grouped_heads, shape_of};
use crate::{DType, Layout, OutputSpec, Result, Shape, Tensor, ensure, invalid, limits};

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
    pub fn check(self) -> Result<Attention<'a>> {
        let Self { query, key, value, .. } = self;
        let view = |tensor| Layout::Bnsd.checked_view(tensor, 1);
        let (queries, keys, values) = (view(query)?, view(key)?, view(value)?);
        query.expect_dtype(DType::FLOATS)?;
        key.expect_dtype_of(&query)?;
        value.expect_dtype_of(&query)?;
        grouped_heads(&queries, &keys)?;
        value.expect_size(3, "head size", 1..=limits::HEAD_SIZE)?;
        value.expect_shape(&key.shape().with(3, value.size(3)), shape_of(&key))?;
        let (items, given) = (query.size(0), key.size(0));
        ensure!(
            given == items || given == 1,
            "key has a batch size of {given}, but must have 1 or the {items} of query"
        );
        let whole = |view: Tensor<'a>| {
            let shape = view.shape().with(0, items);
            view.broadcast_to(&shape)
                .ok_or_else(|| invalid!("{} would have too many elements as {shape:?}", view.name()))
        };
        // An integer mask is refused: libraries disagree on what its 1 means.
        let (dtypes, scores) = ([DType::FLOATS, &[DType::Bool]].concat(), query.shape().with(3, key.size(2)));
        Ok(Attention {
            args: self,
            views: [queries, whole(keys)?, whole(values)?],
            mask: self.attn_mask.map(|mask| broadcast_mask(mask, &dtypes, &scores)).transpose()?,
            scale: finite("scale", self.scale.unwrap_or((query.size(3) as f64).powf(-0.5)))?,
        })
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
