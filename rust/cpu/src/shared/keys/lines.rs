//! A chunk of keys as the products of few rows read it.

use mie_tile::{Decodable, Lines};

use super::runs::{KeyRun, Sink, Stored};

pub struct KeyLines<'a> {
    /// The keys and their rope.
    pub(super) keys: [Lines<'a>; 2],
    /// Absent if the keys serve.
    pub(super) values: Option<Lines<'a>>,
}

impl<'a> KeyLines<'a> {
    pub(super) fn values(&self) -> &Lines<'a> {
        self.values.as_ref().unwrap_or(&self.keys[0])
    }

    /// Adds copies in f32. A rope that has no list of its own ends the key.
    #[inline]
    pub(super) fn push_decoded<R: Decodable>(&mut self, keys: &R, rope: Option<&R>, values: &R) {
        let [own, ropes] = &mut self.keys;
        own.push_decoded(keys, rope.filter(|_| ropes.is_unused()));
        rope.filter(|_| !ropes.is_unused()).inspect(|&rope| ropes.push_decoded(rope, None));
        self.values.iter_mut().for_each(|own| own.push_decoded(values, None));
    }
}

impl<'a> Sink<'a> for KeyLines<'a> {
    fn clear(&mut self) {
        self.keys.iter_mut().chain(&mut self.values).for_each(Lines::clear);
    }

    fn push_run(&mut self, run: &KeyRun<'a>) {
        self.keys[0].push(run.keys.values());
        if let Some(rope) = run.rope {
            self.keys[1].push(rope);
        }
        if let Some(values) = &mut self.values {
            values.push(run.values.values());
        }
    }

    fn push_picked(&mut self, stored: &Stored<'a>, places: &[[usize; 2]]) {
        let [keys, rope] = &mut self.keys;
        let views = [
            (Some(keys), Some(&stored.keys.rows)),
            (Some(rope), stored.keys.rope.as_ref()),
            (self.values.as_mut(), stored.values.map(|values| &values.rows)),
        ];
        for (lines, view) in views.into_iter().filter_map(|(lines, view)| lines.zip(view)) {
            lines.push_picked(view, stored.head, places);
        }
    }
}
