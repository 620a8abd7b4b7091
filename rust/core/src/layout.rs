//! The orders in which callers keep batch, tokens, heads and head size.

use std::fmt;

use crate::{Result, Tensor, ensure, limits};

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
    pub fn view<'a, Access: Copy>(self, tensor: Tensor<'a, Access>, heads: usize) -> Tensor<'a, Access> {
        match self {
            Self::Bsnd | Self::PaBsnd => tensor,
            Self::Tnd => tensor.unsqueeze(0),
            Self::Bnsd => tensor.transpose(1, 2),
            Self::Bsh => tensor.unflatten(2, heads),
        }
    }

    /// [`Self::view`] for an argument that has not been checked yet.
    pub(crate) fn checked_view<'a>(self, tensor: Tensor<'a>, heads: usize) -> Result<Tensor<'a>> {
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
        let view = self.view(tensor, heads);
        match self {
            Self::Tnd => {}
            Self::PaBsnd => view.expect_size(1, "block size", 1..=limits::TOKENS)?,
            _ => {
                view.expect_size(0, "batch size", 0..=limits::SEQUENCES)?;
                view.expect_size(1, "sequence length", 0..=limits::TOKENS)?;
            }
        }
        Ok(view)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
