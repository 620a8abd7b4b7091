//! The orders in which callers keep batch, tokens, heads and head size.

use std::fmt;

use crate::check::alternatives;
use crate::{Error, Operator, Result, Span, Tensor, ensure, invalid, limits};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// `[B, S, N, D]`
    Bsnd,
    /// `[T, N, D]`: sequences packed end to end.
    Tnd,
    /// `[blocks, block size, N, D]`, read through a block table.
    PaBsnd,
    /// `[B, N, S, D]`
    Bnsd,
    /// `[B, S, N * D]`
    Bsh,
}

impl Layout {
    pub const ALL: [Self; 5] = [Self::Bsnd, Self::Tnd, Self::PaBsnd, Self::Bnsd, Self::Bsh];

    pub(crate) const DEEPSEEK_QUERY: &[Self] = &[Self::Bsnd, Self::Tnd];
    pub(crate) const DEEPSEEK_KEY: &[Self] = &[Self::Bsnd, Self::Tnd, Self::PaBsnd];
    pub(crate) const DENSE: &[Self] = &[Self::Bnsd];
    pub(crate) const BLOCKS: &[Self] = &[Self::Tnd, Self::Bnsd];
    pub(crate) const ESTIMATED: &[Self] = &[Self::Bnsd, Self::Bsnd, Self::Bsh];

    /// In either letter case. V4's operators spell the paged layout `PA_BBND`.
    pub fn from_name(name: &str) -> Option<Self> {
        let known = Self::ALL.into_iter().find(|layout| layout.name().eq_ignore_ascii_case(name));
        known.or(name.eq_ignore_ascii_case("PA_BBND").then_some(Self::PaBsnd))
    }

    /// The error for a `value` that is no layout at all. It offers those that the operator's argument takes.
    pub fn unknown(operator: &str, argument: &str, value: impl fmt::Display) -> Error {
        let taken = match (Operator::from_name(operator), argument) {
            (_, "layout" | "layout_q" | "layout_query") | (Some(Operator::SparseFlashMlaGrad), _) => {
                Self::DEEPSEEK_QUERY
            }
            (_, "layout_key" | "layout_kv") => Self::DEEPSEEK_KEY,
            (_, "q_input_layout" | "kv_input_layout") => Self::BLOCKS,
            (Some(Operator::La), _) => Self::DENSE,
            (Some(Operator::SparseBlockEstimate | Operator::AdaBlockSparseAttention), _) => Self::ESTIMATED,
            _ => &Self::ALL,
        };
        invalid!("{argument} is {value}, but must be {}", alternatives(taken))
    }

    pub const fn c_name(self) -> &'static std::ffi::CStr {
        match self {
            Self::Bsnd => c"BSND",
            Self::Tnd => c"TND",
            Self::PaBsnd => c"PA_BSND",
            Self::Bnsd => c"BNSD",
            Self::Bsh => c"BSH",
        }
    }

    pub fn name(self) -> &'static str {
        self.c_name().to_str().expect("names are ASCII")
    }

    /// Views a tensor in this layout as `[items, tokens, heads, size]`, which is all that kernels know. Packed
    /// sequences are one item, and each page of a cache is one. Only BSH needs `heads`.
    #[inline(always)]
    pub fn view<'a, Access: Copy>(self, tensor: Tensor<'a, Access>, heads: usize) -> Tensor<'a, Access> {
        match self {
            Self::Bsnd | Self::PaBsnd => tensor,
            Self::Tnd => tensor.unsqueeze(0),
            Self::Bnsd => tensor.transpose(1, 2),
            Self::Bsh => tensor.unflatten(2, heads),
        }
    }

    /// How a query token is indexed in the caller's tensors, for messages.
    pub(crate) fn token_index(self, span: &Span, token: usize) -> String {
        if self == Self::Tnd { format!("[{}]", span.start + token) } else { format!("[{}][{token}]", span.item) }
    }

    /// [`Self::checked_view`] where the caller chose the layout, in the argument called `chosen_by`.
    pub(crate) fn chosen_view<'a>(self, chosen_by: &str, tensor: Tensor<'a>, heads: usize) -> Result<Tensor<'a>> {
        self.checked_view(tensor, heads).map_err(|error| error.hint(format_args!("{chosen_by} is {self}")))
    }

    /// [`Self::view`] for an argument that has not been checked yet.
    #[inline(always)]
    pub(crate) fn checked_view<'a, Access: Copy>(
        self,
        tensor: Tensor<'a, Access>,
        heads: usize,
    ) -> Result<Tensor<'a, Access>> {
        self.check_axes(&tensor, heads)?;
        Ok(self.view(tensor, heads))
    }

    pub(crate) fn check_axes<Access: Copy>(self, tensor: &Tensor<Access>, heads: usize) -> Result<()> {
        let (rank, axes) = match self {
            Self::Bsnd => (4, "[B, S, N, D] for layout BSND"),
            Self::Tnd => (3, "[T, N, D] for layout TND"),
            Self::PaBsnd => (4, "[blocks, block size, N, D] for layout PA_BSND"),
            Self::Bnsd => (4, "[B, N, S, D] for layout BNSD"),
            Self::Bsh => (3, "[B, S, N * D] for layout BSH"),
        };
        tensor.expect_rank(rank, axes)?;
        if self == Self::Bsh {
            let (name, width) = (tensor.name(), tensor.size(2));
            ensure!(width % heads == 0, "{name} is {width} wide, but must be a multiple of its {heads} heads");
        }
        match self {
            Self::Tnd => Ok(()),
            Self::PaBsnd => tensor.expect_size(1, "block size", 1..=limits::TOKENS),
            _ => {
                tensor.expect_size(0, "batch size", 0..=limits::SEQUENCES)?;
                tensor.expect_size(if self == Self::Bnsd { 2 } else { 1 }, "sequence length", 0..=limits::TOKENS)
            }
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
