//! What `linear` and `experts` refuse, by name and value.

use mie_conformance::DType::{self, *};
use mie_conformance::{Array, Call, Case, Operator, Threads, last_error};
use mie_ops::{MIE_INVALID_ARGUMENT, MIE_OK};

fn ones(dtype: DType, shape: &[usize]) -> Array {
    Array::expanded(dtype, shape, 1.0)
}

/// e4m3 in blocks of 128.
fn linear() -> Case {
    let mut case = Case::new(Operator::named("linear"));
    case.set("x", ones(F32, &[2, 192])).set("weight", ones(F8, &[576, 192])).set("scale", ones(F32, &[5, 2]));
    case
}

fn experts(name: &str, [tokens, slots, count, hidden, width]: [usize; 5]) -> Case {
    let mut case = Case::new(Operator::named(name));
    case.set("x", ones(F32, &[tokens, hidden]))
        .set("topk_ids", Array::expanded(I32, &[tokens, slots], 0.0))
        .set("topk_weights", ones(F32, &[tokens, slots]))
        .set("gate_up", ones(Bf16, &[count, 2 * width, hidden]))
        .set("down", ones(Bf16, &[count, hidden, width]));
    if name == "experts_backward" {
        case.set("grad", ones(F32, &[tokens, hidden]));
    }
    case
}

/// Once changed, a valid call is refused in those words, and the outputs that it would have had stay unwritten.
#[track_caller]
fn assert_refused(valid: &Case, words: &[&str], change: impl FnOnce(&mut Case) -> &mut Case) {
    let mut call = Call::without_outputs(change(&mut valid.clone()), 0);
    call.provide_outputs(Call::without_outputs(valid, 0).describe().expect("a valid call"));
    assert_eq!(call.run(Threads::Default), MIE_INVALID_ARGUMENT, "{words:?}");
    assert!(words.iter().all(|words| last_error().contains(words)), "{words:?} are not in: {}", last_error());
    call.assert_refused_cleanly();
}

#[test]
fn only_the_listed_pairs_of_dtypes_are_formats() {
    let dtypes = [Bf16, F16, F32, F64, F8, E8M0, I8, U8, Bool, I32, I64];
    for (weight, scale) in dtypes
        .into_iter()
        .flat_map(|weight| dtypes.map(Some).into_iter().chain([None]).map(move |scale| (weight, scale)))
    {
        let packing = match (weight, scale) {
            (Bf16 | F16 | F32, None) | (F8 | I8, Some(Bf16 | F16 | F32)) | (F8, Some(E8M0 | U8)) => Some(1),
            (U8 | I8, Some(E8M0 | U8)) => Some(2),
            (I32, Some(Bf16 | F16 | F32)) => Some(8),
            _ => None,
        };
        let mut case = linear();
        case.set("weight", ones(weight, &[576, 192 / packing.unwrap_or(1)]));
        case.set("scale", scale.map(|scale| ones(scale, &[5, 2])));
        match packing {
            Some(_) => assert_eq!(Call::new(&case).run(Threads::Default), MIE_OK),
            None => assert_refused(&linear(), &["weight", "dtype"], |valid| {
                *valid = case;
                valid
            }),
        }
    }
}

#[test]
fn linear_refuses_scales_and_sizes_that_do_not_fit() {
    let valid = &linear();
    assert_refused(valid, &["scale is missing"], |case| case.set("scale", None));
    assert_refused(valid, &["scale is given"], |case| case.set("weight", ones(Bf16, &[576, 192])));
    for (shape, words) in [
        (&[4, 2][..], ["scale has 4 rows", "576"]),
        (&[0, 2], ["scale has 0 rows", "576"]),
        (&[5, 4], ["scale has 4 columns", "192"]),
        (&[5, 12], ["blocks of 16", "at least 32"]),
        (&[576], ["scale has shape [576]", "one element"]),
        (&[1, 5, 2], ["scale has shape [1, 5, 2]", "rank"]),
    ] {
        assert_refused(valid, &words, |case| case.set("scale", ones(F32, shape)));
    }
    assert_refused(valid, &["192", "384 columns", "mxfp4"], |case| {
        case.set("weight", ones(I8, &[576, 192])).set("scale", ones(U8, &[1]))
    });
    assert_refused(valid, &["192", "1536 columns", "int4"], |case| case.set("weight", ones(I32, &[576, 192])));
    assert_refused(valid, &["192", "576", "transposed"], |case| case.set("transposed", true));
    assert_refused(valid, &["transposed is 2"], |case| case.set("transposed", 2i64));
    assert_refused(valid, &["bias", "[192]", "[576]"], |case| case.set("bias", ones(F32, &[192])));
    assert_refused(valid, &["weight has shape [192]"], |case| case.set("weight", ones(F8, &[192])));
    assert_refused(valid, &["x has", "2", "[3, 576, 192]"], |case| {
        case.set("weight", ones(F8, &[3, 576, 192])).set("scale", ones(F32, &[3, 5, 2]))
    });
}

#[test]
fn experts_refuse_bad_ids_attributes_and_sizes() {
    for name in ["experts", "experts_backward"] {
        let valid = &experts(name, [2, 2, 3, 64, 48]);
        for (id, words) in [(3.0, "[1][1] is 3, but gate_up has 3"), (-2.0, "is -2"), (4294967296.0, "is 4294967296")] {
            let ids = Array::new(I64, &[2, 2], &[0.0, -1.0, 2.0, id]);
            assert_refused(valid, &["topk_ids", words], |case| case.set("topk_ids", ids));
        }
        assert_refused(valid, &["activation is 'gelu'"], |case| case.set("activation", "gelu"));
        for limit in [0.0, -1.0, 1e-300, 1e300, f64::INFINITY, f64::NAN] {
            assert_refused(valid, &[&format!("limit is {limit:?}")], |case| {
                case.set("has_limit", true).set("limit", limit)
            });
        }
        for (name, shape, words) in [
            ("gate_up", &[3, 95, 64][..], "95 rows"),
            ("gate_up", &[3, 96, 32], "32 columns"),
            ("down", &[2, 64, 48], "2"),
            ("down", &[3, 63, 48], "63"),
            ("down", &[3, 64, 47], "47 columns"),
            ("gate_up_bias", &[3, 48], "[3, 96]"),
            ("down_bias", &[64], "[3, 64]"),
            ("topk_weights", &[2, 3], "[2, 3]"),
        ] {
            assert_refused(valid, &[name, words], |case| case.set(name, ones(Bf16, shape)));
        }
        // Blocks of 32 rows cut the whole of gate_up into 3, but each half into 2.
        let mut alternating = valid.clone();
        alternating.set("gate_up", ones(F8, &[3, 96, 64])).set("gate_up_scale", ones(F32, &[3, 3, 2]));
        alternating.set("activation", "swigluoai");
        assert_refused(&alternating, &["gate_up_scale has 3 rows", "even"], |case| case.set("activation", "silu"));
    }
}

/// Each size in turn is accepted at its limit and refused past it, while the others are 1.
fn assert_limits<const N: usize>(limits: [usize; N], make: impl Fn([usize; N]) -> Case) {
    for (axis, limit) in limits.into_iter().enumerate() {
        let with = |size| make(std::array::from_fn(|at| if at == axis { size } else { 1 }));
        assert!(Call::without_outputs(&with(limit), 0).describe().is_ok(), "{}", last_error());
        // The message about a width gives gate_up's rows.
        let past = if limit == 1 << 19 { 2 * (limit + 1) } else { limit + 1 };
        super::assert_past_limit(&with(limit + 1), past);
    }
}

#[test]
fn sizes_of_weights_are_accepted_up_to_their_limits_and_refused_past_them() {
    assert_limits([(1 << 31) - 1, 1 << 16, 1 << 20, 1 << 20], |[tokens, count, rows, columns]| {
        let mut case = Case::new(Operator::named("linear"));
        case.set("x", ones(F32, &[tokens, count, columns])).set("weight", ones(F32, &[count, rows, columns]));
        case
    });
    assert_limits([(1 << 31) - 1, 1 << 16, 1 << 16, 1 << 20, 1 << 19], |sizes| experts("experts", sizes));
}

#[test]
fn vast_repeated_ids_are_not_walked() {
    let mut case = experts("experts", [(1 << 31) - 1, 1 << 16, 1, 0, 1]);
    assert_eq!(Call::new(&case).run(Threads::Default), MIE_OK);
    case.set("topk_ids", ones(I32, &[(1 << 31) - 1, 1 << 16]));
    assert_eq!(Call::new(&case).run(Threads::Default), MIE_INVALID_ARGUMENT);
}
