//! Damage to a valid call that no backend may accept: to its pointers, struct sizes, descriptions and outputs.

use std::{ptr, slice};

use mie_ops::declaration::Kind;
use mie_ops::{MIE_DEVICE_ASCEND, MIE_DEVICE_META, MIE_MAX_RANK, mie_context, mie_dtype, mie_tensor};

use crate::draw::Draw;
use crate::{Call, DType, dtype};

/// Does one piece of damage and names it. Also gives the context to call with.
pub fn apply(draw: &mut Draw, call: &mut Call) -> (&'static str, *const mie_context) {
    loop {
        let damage = match draw.rng.u8(..12) {
            0 => return ("a bad context", context(draw, call)),
            1 => argument_struct(draw, call),
            2 => field(draw, call),
            3 => output_list(draw, call),
            4 | 5 => output(draw, call),
            6 => overlap(draw, call),
            _ => {
                let tensor = draw.pick(&tensors(call));
                // SAFETY: the call keeps its descriptions, and nothing else refers to this one.
                description(draw, call, unsafe { &mut *tensor })
            }
        };
        if let Some(damage) = damage {
            return (damage, ptr::null());
        }
    }
}

/// The descriptions of every input, and then of every output.
fn tensors(call: &Call) -> Vec<*mut mie_tensor> {
    let inputs = call
        .fields
        .iter()
        .filter(|(field, _)| matches!(field.kind, Kind::Tensor | Kind::Written))
        .map(|(field, _)| call.input(field.name));
    inputs.filter(|input| !input.is_null()).chain((0..call.count).map(|at| call.output(at))).collect()
}

fn shape(tensor: &mie_tensor) -> Vec<i64> {
    // SAFETY: the description is not damaged yet.
    unsafe { slice::from_raw_parts(tensor.shape, tensor.ndim as usize) }.to_vec()
}

fn element_size(tensor: &mie_tensor) -> usize {
    usize::from(tensor.dtype.bits / 8)
}

pub fn misaligned<T>(draw: &mut Draw, pointer: *mut T) -> *mut T {
    pointer.wrapping_byte_add(draw.rng.usize(1..8))
}

fn null_or_misaligned<T>(draw: &mut Draw, pointer: *mut T) -> *mut T {
    if draw.rng.bool() { ptr::null_mut() } else { misaligned(draw, pointer) }
}

/// Too small, not whole fields, or longer than the library knows.
pub fn bad_struct_size(draw: &mut Draw, known: usize) -> usize {
    draw.pick(&[0, 1, 4, 7, 9, known - 4, known - 1, known + 1, known + 8, known + (1 << 32), 1 << 63, usize::MAX])
}

fn context(draw: &mut Draw, call: &mut Call) -> *const mie_context {
    let size = size_of::<mie_context>();
    let (kind, bad_size) = (draw.rng.u8(..3), bad_struct_size(draw, size));
    let threads = if kind == 0 { draw.pick(&[-1, i64::MIN]) as usize } else { 1 };
    let mut words = vec![0; size / 8];
    words[..2].copy_from_slice(&[if kind == 1 { bad_size } else { size }, threads]);
    let context = call.keep(&words);
    if kind == 2 { misaligned(draw, context).cast() } else { context.cast() }
}

fn argument_struct(draw: &mut Draw, call: &mut Call) -> Option<&'static str> {
    if draw.one_in(3) {
        call.args = null_or_misaligned(draw, call.args);
        return Some("a bad pointer to the arguments");
    }
    // Through a field, so that a struct that another points to is reached too.
    let (field, address) = draw.pick(&call.fields);
    let size = address.wrapping_byte_sub(field.offset);
    // SAFETY: the struct begins with its size.
    unsafe { size.write(bad_struct_size(draw, size.read())) };
    Some("a bad struct_size")
}

fn field(draw: &mut Draw, call: &Call) -> Option<&'static str> {
    let (field, address) = draw.pick(&call.fields);
    // SAFETY: the field lies in a struct that the call keeps, and a list's count follows its pointer.
    let words = unsafe { slice::from_raw_parts_mut(address.cast::<*mut u8>(), (field.end() - field.offset) / 8) };
    match field.kind {
        Kind::Tensor | Kind::Written => words[0] = misaligned(draw, words[0]),
        Kind::Forward => words[0] = null_or_misaligned(draw, words[0]),
        Kind::Sizes if draw.rng.bool() => {
            words[1] = ptr::without_provenance_mut(draw.pick(&[1 << 31, 1 << 61, usize::MAX]))
        }
        Kind::Sizes => {
            (words[0], words[1]) = (null_or_misaligned(draw, words[0]), words[1].map_addr(|count| count.max(1)))
        }
        _ => return None,
    }
    Some("a bad pointer or count in a field")
}

fn description(draw: &mut Draw, call: &mut Call, tensor: &mut mie_tensor) -> Option<&'static str> {
    let mut sizes = shape(tensor);
    let (has_elements, axis) = (!sizes.contains(&0), draw.rng.choice(0..sizes.len()));
    match draw.rng.u8(..10) {
        0 if has_elements => tensor.data = ptr::null_mut(),
        1 if has_elements && element_size(tensor) > 1 => {
            let shift = draw.rng.usize(1..element_size(tensor));
            if draw.rng.bool() {
                tensor.byte_offset += shift as u64;
            } else {
                tensor.data = tensor.data.wrapping_byte_add(shift);
            }
        }
        2 => tensor.ndim = draw.pick(&[-1, i32::MIN, MIE_MAX_RANK as i32 + 1, 256 + tensor.ndim, i32::MAX]),
        3 => {
            let (code, bits) = (draw.rng.u8(..16), draw.pick(&[0, 1, 4, 8, 12, 16, 32, 64, 128, 255]));
            let lanes = draw.pick(&[0, 2, 257]);
            let dtype = draw.pick(&[mie_dtype { code, bits, lanes: 1 }, mie_dtype { lanes, ..tensor.dtype }]);
            tensor.dtype = Some(dtype).filter(|&dtype| DType::from_c(dtype).is_none())?;
        }
        4 => tensor.device.device_type = draw.pick(&[MIE_DEVICE_META, MIE_DEVICE_ASCEND, -1, 2, i32::MAX]),
        5 if axis.is_some() => tensor.shape = null_or_misaligned(draw, tensor.shape.cast_mut()),
        6 if axis.is_some() => tensor.strides = misaligned(draw, tensor.strides.cast_mut()),
        7 => {
            sizes[axis?] = draw.pick(&[-1, -sizes[axis?] - 1, i64::MIN, (1 << 56) + 1, i64::MAX]);
            tensor.shape = call.keep(&sizes);
        }
        // No buffer can cover such a stride, so it is the library that must notice.
        8 if has_elements && sizes[axis?] > 1 => {
            let mut strides = vec![0; sizes.len()];
            strides[axis?] = draw.pick(&[i64::MIN, -(1 << 57), 1 << 57, 1 << 62, i64::MAX]);
            tensor.strides = call.keep(&strides);
        }
        9 if draw.one_in(4) => {
            for other in tensors(call).into_iter().filter(|&other| !ptr::eq(other, tensor)) {
                // SAFETY: the call keeps its descriptions, and this is not the one that is borrowed.
                unsafe { (*other).device.device_type = MIE_DEVICE_META };
            }
            tensor.device.device_type = MIE_DEVICE_META;
        }
        _ => return None,
    }
    Some("a bad description of a tensor")
}

fn output_list(draw: &mut Draw, call: &mut Call) -> Option<&'static str> {
    if call.count > 0 && draw.rng.bool() {
        call.outputs = null_or_misaligned(draw, call.outputs);
    } else {
        let count = draw.pick(&[0, call.count.wrapping_sub(1), call.count + 1, call.count + (1 << 32), usize::MAX]);
        call.count = Some(count).filter(|&count| count != call.count)?;
    }
    Some("a bad list of outputs")
}

/// An output that is well formed, but not the one asked for.
fn output(draw: &mut Draw, call: &mut Call) -> Option<&'static str> {
    // SAFETY: the call keeps its descriptions, and nothing else refers to this one.
    let tensor = unsafe { &mut *call.output(draw.rng.choice(0..call.count)?) };
    let mut sizes = shape(tensor);
    let axis = draw.rng.choice(0..sizes.len())?;
    match draw.rng.u8(..4) {
        0 => {
            let other = draw.pick(dtype::ALL).to_c();
            tensor.dtype = Some(other).filter(|other| *other != tensor.dtype && other.bits <= tensor.dtype.bits)?;
        }
        1 if sizes[axis] > 0 => {
            sizes[axis] -= 1;
            tensor.shape = call.keep(&sizes);
        }
        2 => {
            sizes.insert(axis, 1);
            (tensor.ndim, tensor.shape, tensor.strides) = (tensor.ndim + 1, call.keep(&sizes), ptr::null());
        }
        3 if sizes[axis] > 1 && !sizes.contains(&0) => {
            let stride = |at: usize| if at == axis { 0 } else { sizes[at + 1..].iter().product() };
            tensor.strides = call.keep(&(0..sizes.len()).map(stride).collect::<Vec<i64>>());
        }
        _ => return None,
    }
    Some("a wrong output")
}

/// Moves another tensor onto an output's last element, expanded from there so that its buffer still covers it.
fn overlap(draw: &mut Draw, call: &mut Call) -> Option<&'static str> {
    let (target, moved) = (call.output(draw.rng.choice(0..call.count)?), draw.pick(&tensors(call)));
    // SAFETY: the call keeps its descriptions, and the two are distinct.
    let (target, moved) = (target != moved).then(|| unsafe { (&*target, &mut *moved) })?;
    let bytes = shape(target).iter().product::<i64>() as usize * element_size(target);
    let start = target.data.wrapping_byte_add(target.byte_offset as usize);
    let last = (start.addr() + bytes).checked_sub(element_size(moved))? / element_size(moved) * element_size(moved);
    if bytes == 0 || last < start.addr() || shape(moved).contains(&0) {
        return None;
    }
    (moved.data, moved.byte_offset) = (start.with_addr(last), 0);
    moved.strides = call.keep(&vec![0; moved.ndim as usize]);
    Some("an overlap")
}
