//! Sizes past the limits, outputs that overlap other tensors, and a short run of the fuzzer.

mod weights;

use mie_conformance::{Array, Call, Case, DType, OPERATORS, Operator, Size, Threads, last_error};
use mie_ops::{MIE_INVALID_ARGUMENT, MIE_OK, mie_tensor};

#[test]
fn fuzzed_calls_match_the_reference_or_are_refused_untouched() {
    mie_conformance::fuzz::check(0..4_000);
}

fn floats(shape: &[usize]) -> Array {
    Array::expanded(DType::F32, shape, 1.0)
}

fn indexer([batch, queries, keys, heads, size, top_k]: [usize; 6]) -> Case {
    let mut case = Case::new(Operator::named("lightning_indexer"));
    case.set("query", floats(&[batch, queries, heads, size]))
        .set("key", floats(&[batch, keys, 1, size]))
        .set("weights", floats(&[batch, queries, heads]))
        .set("sparse_count", top_k);
    case
}

fn laser([batch, queries, keys, heads, size]: [usize; 5]) -> Case {
    let mut case = Case::new(Operator::named("la"));
    case.set("query", floats(&[batch, heads, queries, size]))
        .set("key", floats(&[batch, 1, keys, size]))
        .set("value", floats(&[batch, 1, keys, size]))
        .set("head_num", heads);
    case
}

/// The refusal must come from the sizes alone: there are no outputs yet, and the inputs are one element each.
fn assert_past_limit(case: &Case, value: usize) {
    let call = Call::without_outputs(case, 0);
    assert_eq!(call.describe().err(), Some(MIE_INVALID_ARGUMENT), "{case:?}");
    assert_eq!(call.run(Threads::Default), MIE_INVALID_ARGUMENT);
    assert!(last_error().contains(&value.to_string()), "{}", last_error());
}

fn assert_limits<const N: usize>(make: fn([usize; N]) -> Case, first: usize) {
    // Sequences, queries, keys, heads, head size and top-k.
    let limits = [1 << 24, (1 << 31) - 1, (1 << 31) - 1, 1 << 16, 4096, 1 << 20];
    for (axis, &limit) in limits.iter().enumerate().take(N) {
        let with = |size| make(std::array::from_fn(|at| if at == axis { size } else { 1 }));
        assert!(axis < first || Call::without_outputs(&with(limit), 0).describe().is_ok(), "{}", last_error());
        assert_past_limit(&with(limit + 1), limit + 1);
        assert_past_limit(&with(1 << 40), 1 << 40);
    }
}

#[test]
fn sizes_are_accepted_up_to_their_limits_and_refused_past_them() {
    assert_limits(indexer, 0);
    // Describing 2^24 sequences would take a GiB here, as their lengths are kept on the host.
    assert_limits(laser, 1);
}

#[test]
fn an_output_past_the_limit_on_elements_is_refused() {
    assert_past_limit(&indexer([1 << 24, 1 << 30, 1, 1, 1, 1 << 20]), 1 << 30);
}

#[test]
fn every_operator_refuses_a_head_size_past_the_limit() {
    let without_heads = ["adaln", "adaln_v2", "layernorm", "npu_rms_norm", "npu_rotary_mul", "compressor"];
    let on_weights = ["linear", "experts", "experts_backward", "hyper_connection", "npu_mla_process"];
    let without_heads = [&without_heads[..], &on_weights, &["apply_top_k_top_p_custom"]].concat();
    for operator in OPERATORS.iter().filter(|operator| !without_heads.contains(&operator.name)) {
        let mut case = Case::draw(operator, Size::Crowded, 0);
        let rows = ["query", "key", "value", "q", "k", "v", "grad", "ori_kv", "cmp_kv", "x"];
        for (name, tensor) in case.clone().tensors().filter(|(name, _)| rows.contains(name)) {
            let shape = [&tensor.shape()[..tensor.shape().len() - 1], &[8196]].concat();
            case.set(name, Array::expanded(tensor.dtype, &shape, 1.0));
        }
        assert_eq!(Call::without_outputs(&case, 0).run(Threads::Default), MIE_INVALID_ARGUMENT);
        assert!(last_error().contains("head size") && last_error().contains("4096"), "{}", last_error());
    }
}

#[test]
fn a_length_past_the_limit_is_refused_though_the_table_could_hold_it() {
    let mut case = indexer([1, 1, 1 << 16, 1, 1, 1]);
    case.set("layout_key", mie_ops::MIE_LAYOUT_PA_BSND)
        .set("block_table", Array::expanded(DType::I32, &[1, 1 << 16], 0.0))
        .set("actual_seq_lengths_key", Array::new(DType::I64, &[1], &[2147483648.0]));
    let call = Call::new(&case);
    assert_eq!(call.run(Threads::Default), MIE_INVALID_ARGUMENT);
    assert!(last_error().contains("actual_seq_lengths_key[0] is 2147483648"), "{}", last_error());
    call.assert_refused_cleanly();
}

#[test]
fn vast_expanded_tables_and_masks_are_not_walked() {
    let mut case = indexer([1; 6]);
    case.set("layout_key", mie_ops::MIE_LAYOUT_PA_BSND)
        .set("block_table", Array::expanded(DType::I32, &[1, 1 << 56], 0.0))
        .set("actual_seq_lengths_key", Array::new(DType::I32, &[1], &[1.0]));
    assert_eq!(Call::new(&case).run(Threads::Default), MIE_OK);

    let mut case = Case::draw(Operator::named("sliding_window_attention"), Size::Tiny, 0);
    assert_past_limit(case.set("mask", Array::expanded(DType::Bool, &[1 << 40, 4], 1.0)), 1 << 40);
}

fn bytes(tensor: &mie_tensor) -> usize {
    // SAFETY: a call's descriptions are whole.
    let shape = unsafe { std::slice::from_raw_parts(tensor.shape, tensor.ndim as usize) };
    shape.iter().product::<i64>() as usize * usize::from(tensor.dtype.bits / 8)
}

#[test]
fn every_output_is_refused_on_top_of_every_input() {
    for operator in OPERATORS.iter() {
        let mut refused = 0;
        for case in (0..20).map(|seed| Case::draw(operator, Size::Tiny, seed)) {
            let call = Call::new(&case);
            let outputs = call.describe().unwrap().len();
            for (input, output) in case.tensors().flat_map(|(name, _)| (0..outputs).map(move |at| (name, at))) {
                let (input, output) = (call.input(input), call.output(output));
                // SAFETY: the call keeps its descriptions. The input is moved, as one element that the output covers.
                unsafe {
                    let original = *input;
                    let aligned = (*output).dtype.bits >= original.dtype.bits;
                    if bytes(&original) == 0 || bytes(&*output) == 0 || !aligned {
                        continue;
                    }
                    let (data, byte_offset) = ((*output).data, (*output).byte_offset);
                    *input = mie_tensor { data, byte_offset, strides: [0; 8].as_ptr(), ..original };
                    assert_eq!(call.run(Threads::Default), MIE_INVALID_ARGUMENT);
                    *input = original;
                }
                // A packed or written tensor cannot be one repeated element, nor a packed cache's value lie elsewhere.
                assert!(
                    ["overlap", "must be contiguous", "must be key itself"]
                        .iter()
                        .any(|words| last_error().contains(words)),
                    "{}",
                    last_error()
                );
                call.assert_refused_cleanly();
                refused += 1;
            }
        }
        assert!(refused >= 10 || operator.outputs == 0, "{}", operator.name);
    }
}

#[test]
fn an_output_may_touch_an_input_but_share_no_element() {
    let mut case = Case::new(Operator::named("adaln"));
    case.set("x", floats(&[1, 4])).set("scale", floats(&[4])).set("shift", floats(&[4]));
    let call = Call::new(&case);
    for (stride, first) in [(1i64, 4), (-1, 7)] {
        for start in 0..=8 {
            // x is elements 4 to 7, forwards or backwards.
            let (mut memory, strides) = ([3f32; 12], [4, stride]);
            let base = memory.as_mut_ptr();
            // SAFETY: the call keeps its descriptions, and both tensors lie in `memory`.
            unsafe {
                let (x, out) = (&mut *call.input("x"), &mut *call.output(0));
                (x.data, x.byte_offset, x.strides) = (base.add(first).cast(), 0, strides.as_ptr());
                (out.data, out.byte_offset) = (base.add(start).cast(), 0);
            }
            let apart = start == 0 || start == 8;
            assert_eq!(call.run(Threads::Default), if apart { MIE_OK } else { MIE_INVALID_ARGUMENT });
            // A constant row normalises to 0, which leaves the shift.
            assert_eq!(
                memory,
                std::array::from_fn(|at| if apart && (start..start + 4).contains(&at) { 1.0 } else { 3.0 })
            );
        }
    }
}
