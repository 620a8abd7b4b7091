//! Plans, looked at without a runtime. `tests/rust/ascend_launch` runs them.

use mie_core::DType::{Bf16, F32, I8, I32, I64};
use mie_core::ops::{block_sparse, experts, hstu, indexer, linear, norm, window};
use mie_core::{DType, Device, Error, Layout, Problem, Result, Tensor};

use crate::chip::Chip;
use crate::entry::Entry::{
    self, Add, BlockSparse, BlockSparseV2, BlockSparseV3, Fill, HstuBackward, Indexer, IndexerV2, MindspeedIndexer,
    Quotient, Remainder, Window, WindowMetadata, Zero,
};
use crate::entry::Launch;
use crate::guess::{Guess, Guesses};
use crate::indexer_build::IndexerBuild;
use crate::plan::Plan;
use crate::target::{Release, Target};
use crate::view::Storage;

const ADDRESS: usize = 0x1000;

fn with_strides<Access: Copy>(
    name: &'static str,
    dtype: DType,
    shape: &[i64],
    strides: Option<&[i64]>,
) -> Tensor<'static, Access> {
    // SAFETY: a device's memory is never read.
    unsafe {
        Tensor::from_raw(name, std::ptr::without_provenance_mut(ADDRESS), dtype, Device::Ascend(0), shape, strides)
    }
    .unwrap()
}

fn tensor<Access: Copy>(name: &'static str, dtype: DType, shape: &[i64]) -> Tensor<'static, Access> {
    with_strides(name, dtype, shape, None)
}

fn on(chip: Chip) -> Target<'static> {
    let (indexer, guesses) = (Ok(IndexerBuild::Stock), Guesses::default());
    Target { chip, indexer, installed: &|_| Some(Release::Later), guesses, deterministic: false }
}

fn plan(problem: Problem, target: &Target) -> Result<Plan> {
    let sizes = |shape: &[usize]| shape.iter().map(|&size| size as i64).collect::<Vec<_>>();
    let outputs: Vec<_> =
        problem.outputs().iter().map(|spec| tensor(spec.name, spec.dtype, &sizes(&spec.shape))).collect();
    super::plan(&problem, &outputs, target)
}

fn entries(plan: &Plan) -> Vec<Entry> {
    plan.launches.iter().map(Launch::entry).collect()
}

fn plan_indexer(target: &Target, change: impl FnOnce(&mut indexer::Args)) -> Result<Plan> {
    let mut args = indexer::Args {
        results: indexer::Results::IndicesAndValues { return_value: false },
        query: tensor("query", Bf16, &[2, 1, 64, 128]),
        key: tensor("key", Bf16, &[8, 256, 1, 128]),
        weights: tensor("weights", Bf16, &[2, 1, 64, 1]),
        actual_seq_lengths_query: None,
        actual_seq_lengths_key: Some(tensor("actual_seq_lengths_key", I32, &[2])),
        block_table: Some(tensor("block_table", I32, &[2, 4])),
        layout_query: Layout::Bsnd,
        layout_key: Layout::PaBsnd,
        sparse_count: 2048,
        sparse_mode: 3,
        pre_tokens: i64::MAX,
        next_tokens: i64::MAX,
        cmp_ratio: 1,
        cmp_residual: None,
        query_dequant_scale: None,
        key_dequant_scale: None,
        key_format: "",
    };
    change(&mut args);
    plan(Problem::Indexer(args.check()?), target)
}

#[test]
fn a_tidy_call_is_one_launch_on_the_callers_memory() {
    let plan = plan_indexer(&on(Chip::A2), |_| {}).unwrap();
    let [Launch::Indexer { key, weights, values, .. }] = plan.launches[..] else { panic!("{plan:?}") };
    assert_eq!((plan.scratch_bytes, key.storage), (0, Storage::Caller(ADDRESS)));
    assert_eq!((&*weights.shape, &*values.shape), (&[2, 1, 64][..], &[0][..]));
}

#[test]
fn untidy_inputs_are_staged_in_separate_aligned_scratch() {
    let plan = plan_indexer(&on(Chip::A2), |args| {
        args.query = with_strides("query", Bf16, &[2, 1, 64, 128], Some(&[128, 0, 256, 1]));
        args.block_table = Some(tensor("block_table", I64, &[2, 4]));
    })
    .unwrap();
    let [Launch::Copy { .. }, Launch::Cast { .. }, Launch::Indexer { query, table: Some(table), .. }] =
        plan.launches[..]
    else {
        panic!("{plan:?}")
    };
    assert_eq!([query.storage, table.storage], [Storage::Scratch(0), Storage::Scratch(32_768)]);
    assert_eq!((table.dtype, plan.scratch_bytes), (I32, 32_768 + 512));
}

#[test]
fn negative_strides_are_refused() {
    let reversed = with_strides("block_table", I32, &[2, 4], Some(&[4, -1]));
    let message = "block_table has strides [4, -1], but Ascend takes no negative ones";
    assert_eq!(
        plan_indexer(&on(Chip::A2), |args| args.block_table = Some(reversed)),
        Err(Error::Unsupported(message.into()))
    );
}

#[test]
fn the_second_indexer_takes_what_the_first_cannot() {
    let kernel =
        |target: &Target, change: fn(&mut indexer::Args)| plan_indexer(target, change).unwrap().kernel().unwrap();
    let (a2, a5) = (on(Chip::A2), on(Chip::A5));
    assert_eq!(kernel(&a2, |args| args.cmp_ratio = 4), IndexerV2);
    assert_eq!(kernel(&a2, |args| (args.cmp_ratio, args.sparse_mode) = (4, 0)), Indexer);
    assert_eq!(kernel(&a2, |args| args.results = indexer::Results::IndicesAndValues { return_value: true }), IndexerV2);
    assert_eq!(kernel(&a5, |args| args.sparse_count = 2049), IndexerV2);
    let f32_weights: fn(&mut indexer::Args) = |args| args.weights = tensor("weights", F32, &[2, 1, 64]);
    assert_eq!([kernel(&a2, f32_weights), kernel(&a5, f32_weights)], [Indexer, IndexerV2]);
    assert_eq!(
        kernel(&Target { installed: &|entry| (entry != Indexer).then_some(Release::Later), ..a2 }, |_| {}),
        IndexerV2
    );
}

#[test]
fn mindspeed_gets_lengths_in_tokens() {
    let target = Target { indexer: Ok(IndexerBuild::Mindspeed), ..on(Chip::A3) };
    assert_eq!(entries(&plan_indexer(&target, |args| args.cmp_ratio = 4).unwrap()), [Zero, Add, MindspeedIndexer]);
}

#[test]
fn a_kernel_is_refused_on_a_chip_that_lacks_it() {
    let refusal = plan_indexer(&Target { indexer: Ok(IndexerBuild::Mindie), ..on(Chip::A3) }, |_| {});
    let message = "the chip is an Ascend A3, but aclnnLightningIndexer runs only on Ascend A2";
    assert_eq!(refusal, Err(Error::Unsupported(message.into())));
}

#[test]
fn empty_problems_reach_no_kernel() {
    let no_keys = plan_indexer(&on(Chip::A2), |args| args.key = tensor("key", Bf16, &[0, 256, 1, 128]));
    assert_eq!(entries(&no_keys.unwrap()), [Fill]);
    let no_queries = plan_indexer(&on(Chip::A2), |args| {
        (args.query, args.weights) = (tensor("query", Bf16, &[2, 0, 64, 128]), tensor("weights", Bf16, &[2, 0, 64]));
    });
    assert_eq!(no_queries, Ok(Plan::default()));
}

fn plan_window(target: &Target, cmp_ratio: Option<i64>) -> Plan {
    let (table, cache) = (tensor("table", I32, &[2, 3]), tensor("cache", Bf16, &[6, 128, 1, 512]));
    let compressed = |cmp_ratio| window::CompressedArgs {
        cmp_block_table: table,
        cmp_kv: cache,
        cmp_ratio,
        cmp_sparse_indices: None,
        skip_holes: None,
    };
    let args = window::Args {
        q: tensor("q", Bf16, &[5, 64, 512]),
        ori_block_table: table,
        ori_kv: cache,
        seqused_kv: tensor("seqused_kv", I32, &[2]),
        sinks: tensor("sinks", F32, &[64]),
        win_size: 128,
        cu_seqlens_q: tensor("cu_seqlens_q", I32, &[3]),
        mask: None,
        compressed: cmp_ratio.map(compressed),
        scale: None,
    };
    plan(Problem::Window(args.check().unwrap()), target).unwrap()
}

#[test]
fn the_window_takes_its_maximum_lengths_from_shapes_and_divides_on_the_device() {
    let plan = plan_window(&on(Chip::A2), Some(128));
    assert_eq!(entries(&plan), [Zero, Quotient, Remainder, WindowMetadata, Window]);
    assert!(matches!(plan.launches[3], Launch::WindowMetadata { max_queries: 5, max_keys: 384, window_left: 127, .. }));
    assert!(!plan.guessed.has(Guess::OtherWindowMaskMode));
}

#[test]
fn a_plain_window_guesses_its_mask_mode() {
    let (likely, other) = (Guesses::default(), Guesses::default().with(Guess::OtherWindowMaskMode));
    for (chip, guesses, mode) in
        [(Chip::A2, likely, 3), (Chip::A2, other, 0), (Chip::A5, likely, 0), (Chip::A5, other, 3)]
    {
        let plan = plan_window(&Target { guesses, ..on(chip) }, None);
        assert!(plan.guessed.has(Guess::OtherWindowMaskMode));
        assert!(matches!(plan.launches[2], Launch::Window { cmp_mask_mode, .. } if cmp_mask_mode == mode));
    }
}

fn plan_block_sparse(target: &Target, dtype: DType, inner_precise: i64) -> Plan {
    let qkv = tensor("qkv", dtype, &[1, 1, 256, 128]);
    let scale = (dtype == DType::F8E4M3).then(|| tensor("scale", F32, &[1, 1, 2, 1]));
    let args = block_sparse::Args {
        query: qkv,
        key: qkv,
        value: qkv,
        block_sparse_mask: None,
        block_shape: &[128, 128],
        q_input_layout: Layout::Bnsd,
        kv_input_layout: Layout::Bnsd,
        num_key_value_heads: 1,
        scale_value: 1.0,
        inner_precise,
        actual_seq_lengths: &[],
        actual_seq_lengths_kv: &[],
        softmax_lse_flag: 0,
        q_dequant_scale: scale,
        k_dequant_scale: scale,
        v_dequant_scale: scale,
        unrounded: false,
    };
    plan(Problem::BlockSparse(args.check().unwrap()), target).unwrap()
}

#[test]
fn block_sparse_uses_the_oldest_version_that_will_do() {
    assert_eq!(entries(&plan_block_sparse(&on(Chip::A5), Bf16, 4)), [Zero, Fill, Fill, BlockSparse]);
    assert_eq!(plan_block_sparse(&on(Chip::A5), DType::F8E4M3, 4).kernel(), Some(BlockSparseV2));
    let newest_alone =
        Target { installed: &|entry| (entry == BlockSparseV3).then_some(Release::Later), ..on(Chip::A5) };
    assert_eq!(plan_block_sparse(&newest_alone, Bf16, 4).kernel(), Some(BlockSparseV3));
}

#[test]
fn block_sparse_maps_precision_to_what_the_chip_has() {
    let sent = |target: &Target, dtype| {
        [0, 1, 4].map(|asked| match plan_block_sparse(target, dtype, asked).launches.pop() {
            Some(Launch::BlockSparse { inner_precise, .. }) => inner_precise,
            other => panic!("{other:?}"),
        })
    };
    assert_eq!([sent(&on(Chip::A2), DType::F16), sent(&on(Chip::A2), Bf16)], [[0, 1, 0], [0, 0, 0]]);
    assert_eq!(sent(&on(Chip::A5), Bf16), [4, 4, 4]);
}

#[test]
fn per_token_modulation_becomes_a_batch_without_a_copy() {
    let x = tensor("x", Bf16, &[2, 5, 48]);
    let args = norm::AdalnArgs { statistics: false, x, scale: x, shift: x, weight: None, bias: None, epsilon: 1e-5 };
    let plan = plan(Problem::Norm(args.check().unwrap()), &on(Chip::A5)).unwrap();
    let [Launch::AdalnV2 { x, scale, mean: None, .. }] = plan.launches[..] else { panic!("{plan:?}") };
    assert_eq!((&*x.shape, &*scale.shape), (&[10, 1, 48][..], &[10, 48][..]));
}

#[test]
fn hstu_resolves_a_scale_of_zero_and_zeroes_its_gradients() {
    let (qkv, offsets) = (tensor("qkv", Bf16, &[20, 2, 32]), tensor("offsets", I64, &[3]));
    let args = hstu::Args {
        grad: Some(qkv),
        need_drab: true,
        q: qkv,
        k: qkv,
        v: qkv,
        seq_offset_q: offsets,
        seq_offset_k: offsets,
        max_seqlen_q: 16,
        max_seqlen_k: 32,
        rab: None,
        mask: None,
        alpha: 1.0,
        scale: 0.0,
        causal: true,
        num_context: None,
        num_target: None,
        target_group_size: 1,
        max_attn_len: 0,
        min_full_attn_seq_len: 0,
        contextual_seq_len: 0,
    };
    let plan = plan(Problem::Hstu(args.check().unwrap()), &on(Chip::A2)).unwrap();
    assert_eq!(entries(&plan), [Zero, Zero, Zero, HstuBackward]);
    assert!(matches!(plan.launches[3], Launch::HstuBackward { scale: 0.0625, context: None, dbias: None, .. }));
}

#[test]
fn a_tidy_linear_is_one_launch_with_no_scratch() {
    for (dtype, scale, entry) in [(Bf16, None, Entry::Matmul), (I8, Some(&[2048, 56]), Entry::QuantMatmul)] {
        let (x, weight) = (tensor("x", Bf16, &[2, 3, 7168]), tensor("weight", dtype, &[2048, 7168]));
        let scale = scale.map(|grid| tensor("scale", Bf16, grid));
        let args = linear::Args { x, weight, scale, bias: None, transposed: false };
        let plan = plan(Problem::Linear(args.check().unwrap()), &on(Chip::A2)).unwrap();
        assert_eq!((entries(&plan), plan.scratch_bytes), (vec![entry], 0));
    }
}

fn plan_experts(chip: Chip, tokens: i64, hidden: i64) -> Result<Plan> {
    let args = experts::Args {
        x: tensor("x", Bf16, &[tokens, hidden]),
        topk_ids: tensor("topk_ids", I32, &[tokens, 8]),
        topk_weights: tensor("topk_weights", F32, &[tokens, 8]),
        gate_up: tensor("gate_up", Bf16, &[256, 4096, hidden]),
        down: tensor("down", Bf16, &[256, hidden, 2048]),
        gate_up_scale: None,
        down_scale: None,
        gate_up_bias: None,
        down_bias: None,
        activation: "silu",
        limit: None,
        grad: None,
    };
    plan(Problem::Experts(args.check()?), &on(chip))
}

#[test]
fn experts_are_five_launches_between_the_masks() {
    use Entry::{Any, Clamp, Combine, Copy, Differs, FillWhere, GroupedV5, Route, Swiglu};
    let plan = plan_experts(Chip::A2, 1, 7168).unwrap();
    let (skipped, strays) = ([Clamp, Differs, Copy, FillWhere], [Clamp, Differs, Any, FillWhere]);
    assert_eq!(entries(&plan), [&skipped[..], &[Route, GroupedV5, Swiglu, GroupedV5, Combine], &strays].concat());
    assert!(plan.scratch_bytes < 256 << 10, "no weight is copied");
}

#[test]
fn experts_refuse_sizes_that_the_vendors_integers_do_not_hold() {
    let refusal = |tokens, hidden| plan_experts(Chip::A3, tokens, hidden).unwrap_err().to_string();
    assert!(refusal(1 << 28, 64).contains("topk_ids has 2147483648 ids"));
    assert!(refusal(1, 65536).contains("gate_up has 65536 columns"));
    assert!(plan_experts(Chip::A5, 1, 65536).is_ok());
}
