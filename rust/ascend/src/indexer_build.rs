//! The choice between the packages that export the indexer under one name.

use mie_core::{Result, invalid};
use once_cell::sync::Lazy;

/// Whose argument list `aclnnLightningIndexer` has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum IndexerBuild {
    Stock,
    Mindie,
    Mindspeed,
}

impl IndexerBuild {
    /// `MIE_OPS_ASCEND_INDEXER`, read once.
    pub fn selected() -> Result<Self> {
        static SELECTED: Lazy<Result<IndexerBuild>> = Lazy::new(|| {
            IndexerBuild::parse(&std::env::var_os("MIE_OPS_ASCEND_INDEXER").unwrap_or_default().to_string_lossy())
        });
        SELECTED.clone()
    }

    fn parse(name: &str) -> Result<Self> {
        let known = [Self::Stock, Self::Mindie, Self::Mindspeed].into_iter().find(|build| build.name() == name);
        known
            .or(name.is_empty().then_some(Self::Stock))
            .ok_or_else(|| invalid!("MIE_OPS_ASCEND_INDEXER is '{name}', but must be stock, mindie or mindspeed"))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Stock => "stock",
            Self::Mindie => "mindie",
            Self::Mindspeed => "mindspeed",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_indexer_is_stock_unless_named() {
        assert_eq!(IndexerBuild::parse(""), Ok(IndexerBuild::Stock));
        assert_eq!(IndexerBuild::parse("mindspeed"), Ok(IndexerBuild::Mindspeed));
        assert!(IndexerBuild::parse("MindIE").is_err());
    }
}
