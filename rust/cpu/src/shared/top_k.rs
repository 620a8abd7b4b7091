//! Exact streaming top-k.

/// Candidates from which a cut is estimated.
const SAMPLE: usize = 512;

/// A score and its index in one integer, so that the better candidate is the smaller and no two are equal.
/// NaN beats everything, -0.0 equals 0.0, and the lower index wins a tie.
pub type Candidate = u64;

/// Loses to every real candidate.
pub const NO_CANDIDATE: Candidate = u64::MAX;

/// Maps f32 bits to an integer that falls as the value rises, and back.
#[inline(always)]
fn flip(bits: u32) -> u32 {
    if bits >> 31 == 0 { bits ^ 0x7fff_ffff } else { bits }
}

#[inline(always)]
pub fn candidate(score: f32, index: usize) -> Candidate {
    let rank = if score.is_nan() { 0 } else { flip((score + 0.0).to_bits()) };
    u64::from(rank) << 32 | index as u64
}

pub fn score_of(candidate: Candidate) -> f32 {
    f32::from_bits(flip((candidate >> 32) as u32))
}

pub fn index_of(candidate: Candidate) -> i32 {
    candidate as i32
}

/// Collects candidates that beat the last cut, and cuts back to the best `k` when full: linear time in all.
pub struct TopK<'a> {
    slots: &'a mut [Candidate],
    k: usize,
    len: usize,
    cut: Candidate,
}

impl<'a> TopK<'a> {
    /// Slots that make cuts rare enough, for at most `keys` candidates.
    pub fn slots_for(k: usize, keys: usize) -> usize {
        keys.min(4 * k.max(64)) + 1
    }

    pub fn new(slots: &'a mut [Candidate], k: usize) -> Self {
        Self { slots, k, len: 0, cut: NO_CANDIDATE }
    }

    pub fn clear(&mut self) {
        (self.len, self.cut) = (0, NO_CANDIDATE);
    }

    /// No lower score can enter any more. It is NaN until the first cut.
    #[inline(always)]
    pub fn floor(&self) -> f32 {
        score_of(self.cut)
    }

    /// Starts again with all of `parts`. A sample of them gives a first cut that a few more than `k` pass,
    /// which leaves little to select from.
    pub fn gather<'p>(&mut self, parts: impl Iterator<Item = &'p [Candidate]> + Clone) {
        let total: usize = parts.clone().map(<[_]>::len).sum();
        self.clear();
        let (mut sample, mut count, stride) = ([0; SAMPLE], 0, total.div_ceil(SAMPLE).max(1));
        let expected = self.k / stride;
        if total > 2 * self.k && expected > 0 {
            let mut next = 0;
            for part in parts.clone() {
                while next < part.len() {
                    (sample[count], count, next) = (part[next], count + 1, next + stride);
                }
                next -= part.len();
            }
            let rank = (expected + 3 * expected.isqrt() + 3).min(count - 1);
            self.cut = *sample[..count].select_nth_unstable(rank).1;
        }
        let guess = self.cut;
        for part in parts.clone() {
            let (eights, rest) = part.as_chunks::<8>();
            eights.iter().for_each(|eight| self.extend_by(eight));
            self.extend_by(rest);
        }
        if self.len < self.k && guess != NO_CANDIDATE {
            self.clear();
            parts.for_each(|part| self.extend(part.iter().copied()));
        }
    }

    /// [`Self::extend`] for a few, with one test for room.
    #[inline(always)]
    pub fn extend_by(&mut self, candidates: &[Candidate]) {
        let Some(room) = self.slots.get_mut(self.len..self.len + candidates.len() + 1) else {
            return self.extend(candidates.iter().copied());
        };
        let mut taken = 0;
        for &candidate in candidates {
            room[taken] = candidate;
            taken += usize::from(candidate < self.cut);
        }
        self.len += taken;
    }

    #[inline(always)]
    pub fn extend(&mut self, candidates: impl Iterator<Item = Candidate>) {
        let (mut len, mut cut) = (self.len, self.cut);
        for candidate in candidates {
            // No branch on the data: a loser is written too, and overwritten by the next.
            self.slots[len] = candidate;
            len += usize::from(candidate < cut);
            if len == self.slots.len() {
                self.len = len;
                self.best();
                (len, cut) = (self.len, self.cut);
            }
        }
        self.len = len;
    }

    /// The best `k`, in no order.
    #[inline(never)]
    pub fn best(&mut self) -> &mut [Candidate] {
        if self.len > self.k {
            self.cut = *self.slots[..self.len].select_nth_unstable(self.k - 1).1;
            self.len = self.k;
        }
        &mut self.slots[..self.len]
    }

    /// The best `k`, best first.
    pub fn sorted(&mut self) -> &[Candidate] {
        let best = self.best();
        best.sort_unstable();
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn top(scores: &[f32], k: usize) -> Vec<i32> {
        let mut slots = vec![0; TopK::slots_for(k, scores.len())];
        let mut top = TopK::new(&mut slots, k);
        top.extend(scores.iter().enumerate().map(|(index, &score)| candidate(score, index)));
        top.sorted().iter().map(|&best| index_of(best)).collect()
    }

    #[test]
    fn special_values_rank_as_documented() {
        let scores = [-0.0, f32::NEG_INFINITY, 0.0, -f32::NAN, f32::INFINITY, -1.0, f32::NAN, 1e-45];
        assert_eq!(top(&scores, 9), [3, 6, 4, 7, 0, 2, 5, 1]);
        for score in [f32::NEG_INFINITY, -1.5, 0.0, 1e-45, f32::INFINITY] {
            assert_eq!(score_of(candidate(score, 5)), score);
        }
        assert!(score_of(candidate(f32::NAN, 5)).is_nan());
    }

    #[test]
    fn gathering_is_exact_even_where_the_sample_misleads() {
        let (k, count) = (200, 4 * SAMPLE);
        let scores: [&dyn Fn(usize) -> f32; 3] =
            [&|at| (at * 7919 % 1000) as f32, &|at| if at % 4 == 0 { at as f32 } else { -1.0 }, &|at| (at % 4) as f32];
        for score in scores {
            let mut all: Vec<_> = (0..count).map(|at| candidate(score(at), at)).collect();
            let mut slots = vec![0; TopK::slots_for(k, count)];
            let mut top = TopK::new(&mut slots, k);
            top.gather(all.chunks(301));
            all.sort_unstable();
            assert_eq!(top.sorted(), &all[..k]);
        }
    }

    #[test]
    fn agrees_with_a_stable_sort() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let (count, k, distinct) = (random.usize(0..2000), random.usize(1..300), random.i32(1..500));
            let scores: Vec<f32> = (0..count).map(|_| random.i32(-distinct..distinct) as f32).collect();
            let mut order: Vec<i32> = (0..count as i32).collect();
            order.sort_by(|&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
            assert_eq!(top(&scores, k), order[..k.min(count)]);
        }
    }
}
