//! Changes to a valid case that leave it well formed in memory. Whether it is still valid is for the reference to say.

use crate::array::Geometry;
use crate::case::Value;
use crate::draw::Draw;
use crate::{Array, Case, dtype};

#[derive(Default)]
pub struct Change {
    pub may_invalidate: bool,
    pub adds_infinity: bool,
}

pub fn apply(draw: &mut Draw, case: &mut Case) -> Change {
    // This comes alone, since a second change could make a valid call that runs for hours.
    if draw.one_in(12) {
        resize(draw, case, |draw, _| draw.pick(&[1 << 31, 1 << 40, 1 << 56, i64::MAX as usize]));
        return Change { may_invalidate: true, adds_infinity: false };
    }
    let mut change = Change::default();
    for _ in 0..draw.pick(&[1, 1, 1, 2, 3]) {
        let kind = draw.rng.u8(..15);
        change.may_invalidate |= kind >= 3;
        match kind {
            0 | 1 => overwrite_element(draw, case, true, |_, _| f64::NAN),
            2 => {
                change.adds_infinity = true;
                overwrite_element(draw, case, true, |draw, _| draw.pick(&[f64::INFINITY, f64::NEG_INFINITY]));
            }
            3..6 => overwrite_element(draw, case, false, |draw, old| integer_near(draw, old as i64) as f64),
            6..10 => change_attribute(draw, case),
            10..13 => change_tensor(draw, case),
            13 => resize(draw, case, |draw, size| draw.pick(&[0, 1, size + 1, size.saturating_sub(1)])),
            // This comes last, since a later change could set a field that is cut off.
            _ => {
                case.truncate(8 * draw.rng.usize(1..case.struct_size / 8));
                break;
            }
        }
    }
    change
}

/// A value that is off by a little, at a limit, or equal to `old` in its low 32 bits.
pub fn integer_near(draw: &mut Draw, old: i64) -> i64 {
    match draw.rng.u8(..4) {
        0 => draw.rng.i64(-2..=5),
        1 => old.wrapping_add(draw.pick(&[-1, 1, 1, 2, old])),
        2 => draw.rng.i64(0..40),
        _ => {
            let int32 = i64::from(i32::MAX);
            draw.pick(&[
                i64::MIN,
                -int32 - 1,
                (1 << 20) + 1,
                int32,
                int32 + 1,
                old.wrapping_add(1 << 32),
                1 << 62,
                i64::MAX,
            ])
        }
    }
}

fn some_tensor(draw: &mut Draw, case: &Case, wanted: impl Fn(&Array) -> bool) -> Option<(&'static str, Array)> {
    let candidates: Vec<_> = case.tensors().filter(|(_, array)| wanted(array)).collect();
    draw.rng.choice(candidates).map(|(name, array)| (name, array.clone()))
}

fn overwrite_element(draw: &mut Draw, case: &Case, float: bool, new: impl Fn(&mut Draw, f64) -> f64) {
    let wanted = |array: &Array| array.dtype.is_float() == float && !array.geometry.is_empty();
    let Some((_, array)) = some_tensor(draw, case, wanted) else { return };
    let index: Vec<usize> = array.shape().iter().map(|&size| draw.rng.usize(..size)).collect();
    let element = &array.storage[array.geometry.position(&index)].value;
    element.set(array.dtype.round(new(draw, element.get())));
}

fn change_attribute(draw: &mut Draw, case: &mut Case) {
    let attributes = case.values.iter_mut().map(|(_, value)| value).filter(|value| !matches!(value, Value::Tensor(_)));
    match draw.rng.choice(attributes.collect::<Vec<_>>()) {
        Some(Value::Int(value)) => *value = integer_near(draw, *value),
        Some(Value::Float(value)) => {
            *value = draw.pick(&[0.0, -0.0, -1.0, 0.25, 1.0, 2.0, 1e-300, 1e300, f64::INFINITY, f64::NAN]);
        }
        Some(Value::Text(text)) => {
            *text = draw.pick(&[
                "",
                "index_fp8",
                "MLA_FP8",
                "npu_mla",
                "v4_fp8",
                "npu_v4",
                "v41_fp8",
                "Half",
                "interleave",
                "fp8",
                "silu",
                "SwigluOAI",
            ]);
        }
        Some(Value::List(list)) => match draw.rng.usize(..list.len() + 3) {
            0 => list.clear(),
            1 => drop(list.pop()),
            2 => list.push(integer_near(draw, 1)),
            at => list[at - 3] = integer_near(draw, list[at - 3]),
        },
        _ => {}
    }
}

fn reshaped(draw: &mut Draw, array: &Array, shape: &[usize]) -> Array {
    Array::laid_out(array.dtype, draw.geometry(shape, true), &array.values())
}

fn change_tensor(draw: &mut Draw, case: &mut Case) {
    let Some((name, array)) = some_tensor(draw, case, |_| true) else { return };
    let mut shape = array.shape().to_vec();
    let axis = draw.rng.usize(..=shape.len());
    match draw.rng.u8(..7) {
        0 => case.set(name, None),
        1 => {
            let slots = case.values.iter().filter(|(_, value)| matches!(value, Value::Tensor(_)));
            let other = draw.pick(&slots.map(|(name, _)| *name).collect::<Vec<_>>());
            case.set(other, array)
        }
        2 | 3 => case.set(name, Array::laid_out(draw.pick(dtype::ALL), array.geometry.clone(), &array.values())),
        4 => {
            shape.insert(axis, draw.pick(&[1, 1, 2]));
            case.set(name, reshaped(draw, &array, &shape))
        }
        5 if axis < shape.len() => {
            shape.remove(axis);
            case.set(name, reshaped(draw, &array, &shape))
        }
        _ => {
            draw.rng.shuffle(&mut shape[axis..]);
            case.set(name, reshaped(draw, &array, &shape))
        }
    };
}

/// Changes one size of a tensor, and often the like axis of the others too, so that they still agree.
fn resize(draw: &mut Draw, case: &mut Case, new_size: impl Fn(&mut Draw, usize) -> usize) {
    let Some((chosen, array)) = some_tensor(draw, case, |array| !array.shape().is_empty()) else { return };
    let axis = draw.rng.usize(..array.shape().len());
    let (old, from_end, everywhere) = (array.shape()[axis], array.shape().len() - 1 - axis, draw.rng.bool());
    let (new, by_end) = (new_size(draw, old), draw.rng.bool());
    for (name, array) in case.clone().tensors().filter(|(name, _)| everywhere || *name == chosen) {
        let mut shape = array.shape().to_vec();
        let axis = if by_end { shape.len().wrapping_sub(from_end + 1) } else { axis };
        let Some(size) = shape.get_mut(axis).filter(|size| **size == old) else { continue };
        *size = new;
        if new <= old + 1 {
            case.set(name, reshaped(draw, array, &shape));
            continue;
        }
        // A stride of 0 lets a small buffer cover a vast axis.
        let mut strides = array.geometry.strides.clone();
        strides[axis] = 0;
        let mut values = array.values().into_iter().cycle();
        case.set(name, Array::filled(array.dtype, Geometry::strided(&shape, strides), || values.next().unwrap_or(0.0)));
    }
}
