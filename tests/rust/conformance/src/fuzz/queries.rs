//! The entry points that run no operator.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use mie_ops::declaration::Value;
use mie_ops::*;

use super::Outcome;
use super::corrupt::{bad_struct_size, misaligned};
use super::mutate::integer_near;
use crate::draw::Draw;
use crate::memory::{Guard, Guarded};
use crate::{Call, Case, OPERATORS, Size, last_error};

pub fn call_one(draw: &mut Draw) -> (&'static str, Outcome) {
    match draw.rng.u8(..8) {
        0..3 => ("init functions", init(draw)),
        3 => ("outputs functions", outputs(draw)),
        4 => ("layout_from_name", layout_from_name(draw)),
        5 | 6 => ("support queries", support(draw)),
        _ => ("names and versions", names(draw)),
    }
}

fn read_text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the library gives null or a string.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into())
}

/// One of `known`, or a string that is cut short, lengthened or not UTF-8; and its index if it is unharmed.
fn text(draw: &mut Draw, known: &[&str]) -> (Guarded, Option<usize>) {
    let mut bytes = draw.pick(known).as_bytes().to_vec();
    match draw.rng.u8(..6) {
        0 => bytes.truncate(draw.rng.usize(..bytes.len())),
        1 => bytes.extend((0..draw.pick(&[1, 3, 5000])).map(|_| draw.rng.u8(1..))),
        _ => {}
    }
    let index = known.iter().position(|name| name.as_bytes() == bytes);
    bytes.push(0);
    (Guarded::copy_of(&bytes, Guard::After), index)
}

/// The pointer, or now and then a null or a misaligned one.
fn unreliable<T>(draw: &mut Draw, pointer: *mut T) -> *mut T {
    let askew = misaligned(draw, pointer);
    draw.pick(&[pointer, pointer, pointer, ptr::null_mut(), askew])
}

fn refused(status: mie_status, result: &Guarded) -> Outcome {
    assert_eq!(status, MIE_INVALID_ARGUMENT, "{}", last_error());
    assert!(result.is_unwritten() && !last_error().is_empty());
    Outcome::Malformed
}

/// An init function writes the declared defaults, and no more bytes than it is told of.
fn init(draw: &mut Draw) -> Outcome {
    let operator = OPERATORS.get(draw.rng.usize(..=OPERATORS.len()));
    let known = operator.map_or(size_of::<mie_context>(), |operator| operator.struct_size);
    let (room, bad_size) = (8 * draw.rng.usize(1..=known / 8), bad_struct_size(draw, known));
    let buffer = Guarded::unwritten(room, Guard::After);
    let (target, size) = (unreliable::<c_void>(draw, buffer.start()), draw.pick(&[room, room, bad_size]));
    // SAFETY: the buffer has `size` bytes, unless that or the pointer is one that must be refused.
    let status = unsafe {
        match operator {
            Some(operator) => (operator.init)(target, size),
            None => mie_context_init(target.cast(), size),
        }
    };
    if target != buffer.start() || size != room {
        return refused(status, &buffer);
    }
    let mut words = vec![0; known / 8];
    words[0] = size as u64;
    assert_eq!(status, MIE_OK);
    for field in operator.iter().flat_map(|operator| operator.fields).filter(|field| field.end() <= size) {
        words[field.offset / 8] = match field.default {
            None => 0,
            Some(Value::Int(value)) => value as u64,
            Some(Value::Float(value)) => value.to_bits(),
            Some(Value::Text(text)) => {
                let address = u64::from_ne_bytes(buffer.bytes()[field.offset..field.end()].try_into().unwrap());
                assert_eq!(read_text(ptr::with_exposed_provenance(address as usize)).as_deref(), text.to_str().ok());
                address
            }
        };
    }
    assert!(buffer.bytes().iter().copied().eq(words.iter().flat_map(|word| word.to_ne_bytes()).take(size)));
    Outcome::Valid
}

/// Every operator call asks for its outputs too, so only the pointer to the answer is left to try.
fn outputs(draw: &mut Draw) -> Outcome {
    let operator = &OPERATORS[draw.rng.usize(..OPERATORS.len())];
    let call = Call::without_outputs(&Case::draw(operator, Size::Tiny, draw.rng.u64(..)), 0);
    let buffer = Guarded::unwritten(operator.outputs * size_of::<mie_output_spec>(), Guard::After);
    let specs = unreliable(draw, buffer.start());
    // SAFETY: the arguments are valid, and so is `specs` unless it must be refused.
    let status = unsafe { (operator.describe)(call.args, specs, operator.outputs) };
    if operator.outputs == 0 {
        assert_eq!(status, MIE_OK);
        return Outcome::Valid;
    }
    if specs != buffer.start() {
        return refused(status, &buffer);
    }
    assert!(status == MIE_OK && !buffer.is_unwritten());
    Outcome::Valid
}

fn layout_from_name(draw: &mut Draw) -> Outcome {
    const NAMES: [&str; 12] =
        ["BSND", "TND", "PA_BSND", "BNSD", "BSH", "PA_BBND", "bsnd", "tnd", "pa_BSND", "Bnsd", "bsh", "pa_bbnd"];
    const VALUES: [i64; 6] =
        [MIE_LAYOUT_BSND, MIE_LAYOUT_TND, MIE_LAYOUT_PA_BSND, MIE_LAYOUT_BNSD, MIE_LAYOUT_BSH, MIE_LAYOUT_PA_BSND];
    let (texts, buffer) = ([(); 3].map(|()| text(draw, &NAMES)), Guarded::unwritten(8, Guard::After));
    let [operator, argument, name] =
        texts.each_ref().map(|(text, _)| if draw.one_in(8) { ptr::null_mut() } else { text.start() });
    let layout = unreliable(draw, buffer.start());
    // SAFETY: each string is null or terminated, and `layout` is valid unless it must be refused.
    let status = unsafe { mie_layout_from_name(operator, argument, name, layout) };
    let Some(index) = texts[2].1.filter(|_| !name.is_null() && layout == buffer.start()) else {
        return refused(status, &buffer);
    };
    assert_eq!((status, buffer.bytes()), (MIE_OK, &VALUES[index % 6].to_ne_bytes()[..]));
    Outcome::Valid
}

fn support(draw: &mut Draw) -> Outcome {
    let ((name, index), buffer) =
        (text(draw, &OPERATORS.each_ref().map(|operator| operator.name)), Guarded::unwritten(8, Guard::After));
    let name = if draw.one_in(8) { ptr::null_mut() } else { name.start() };
    let (detail, whole_backend) = (unreliable::<*const c_char>(draw, buffer.start()), draw.one_in(3));
    let device = draw.pick(&[MIE_DEVICE_CPU, MIE_DEVICE_CPU, MIE_DEVICE_META, MIE_DEVICE_ASCEND, 2, -1, i32::MAX]);
    // SAFETY: the name is null or terminated, and `detail` is null or valid unless it must be refused.
    let status = unsafe {
        if whole_backend { mie_backend_support(device, detail) } else { mie_operator_support(name, device, detail) }
    };
    if device == MIE_DEVICE_ASCEND && [MIE_BACKEND_UNAVAILABLE, MIE_UNSUPPORTED].contains(&status) {
        assert!(buffer.is_unwritten());
        return Outcome::Refused;
    }
    let known = [MIE_DEVICE_CPU, MIE_DEVICE_META, MIE_DEVICE_ASCEND].contains(&device);
    if !known || !detail.is_aligned() || !whole_backend && (name.is_null() || index.is_none()) {
        return refused(status, &buffer);
    }
    assert_eq!(status, MIE_OK);
    if device == MIE_DEVICE_CPU && !detail.is_null() {
        // SAFETY: the call has just written it.
        assert_eq!(read_text(unsafe { detail.read() }), read_text(mie_cpu_isa()));
    }
    Outcome::Valid
}

/// This also proves that the fuzzer knows every operator.
fn names(draw: &mut Draw) -> Outcome {
    let index = integer_near(draw, OPERATORS.len() as i64 - 1) as usize;
    assert_eq!(read_text(mie_operator_name(index)).as_deref(), OPERATORS.get(index).map(|operator| operator.name));
    assert_eq!(read_text(mie_version()).as_deref(), Some(env!("CARGO_PKG_VERSION")));
    assert_eq!(mie_abi_version(), MIE_ABI_VERSION);
    Outcome::Valid
}
