//! Which keys the queries of an HSTU sequence see.

use std::ops::Range;

use crate::Sequence;

/// What holds for every sequence of a causal call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CausalRules {
    pub target_group_size: usize,
    /// How many ranks back a query sees; 0 for all.
    pub window: usize,
    /// The last ranks before the targets, which like the targets see past the window; 0 for not even those.
    pub full_ranks: usize,
    /// Leading tokens that share the first rank and see the whole history.
    pub context_tokens: usize,
}

/// A sequence, and the rules that hide keys from its queries.
#[derive(Debug, Clone, Copy)]
pub struct History {
    pub spans: Sequence,
    pub(super) rules: Option<CausalRules>,
    pub(super) context_queries: usize,
    /// Among the keys. The last of them are among the queries too.
    pub(super) targets: usize,
}

impl History {
    /// The keys that a query sees: a stretch of history, then its own group of targets.
    #[inline]
    pub fn visible_keys(&self, token: usize) -> [Range<usize>; 2] {
        let keys = self.spans.key.len;
        let Some(rules) = &self.rules else { return [0..keys, 0..0] };
        let (history, end) = (keys.saturating_sub(self.targets), self.spans.causal_keys(token));
        // All context tokens have rank 0, and all targets rank `last`.
        let merged = rules.context_tokens.saturating_sub(1);
        let last = history.saturating_sub(merged);
        let rank = end.saturating_sub(merged + 1).min(last);
        if rules.context_tokens > 0 && rank == 0 {
            return if last == 0 { [0..0, end.saturating_sub(1)..end] } else { [0..history, 0..0] };
        }
        let sees_all = rules.window == 0 || (rules.full_ranks > 0 && rank + rules.full_ranks >= last);
        let start = if sees_all || rank <= rules.window { 0 } else { rank - rules.window + merged };
        match (token + self.targets).checked_sub(self.spans.query.len) {
            Some(target) => [start..history, end.saturating_sub(target % rules.target_group_size + 1)..end],
            None => [start..if token < self.context_queries { history } else { end }, 0..0],
        }
    }
}
