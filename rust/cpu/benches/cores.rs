//! How far real plans would scale on many cores. Each item is timed on this thread, and the times are scheduled on
//! ideal cores as workers would claim them. What lies between the phases counts in full. Memory bandwidth, caches that
//! other cores filled and the cost of waking threads are left out, so these are upper bounds.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use mie_core::ops::{experts, hstu, indexer, indexer_grad, linear, sparse_flash};
use mie_core::{DType, Device, Layout, Problem, Tensor};
use mie_cpu::{Precision, Threads};

const CORES: [usize; 3] = [8, 32, 64];
/// A plan runs at least this often, and for at least this long.
const RUNS: usize = 3;
const PATIENCE: Duration = Duration::from_millis(500);

/// Over memory that lives to the end, and whose 32-bit words come from `word`.
fn tensor<Access: Copy>(dtype: DType, shape: &[usize], word: impl FnMut(usize) -> u32) -> Tensor<'static, Access> {
    let words = (shape.iter().product::<usize>() * dtype.size()).div_ceil(4);
    let data = Vec::leak((0..words).map(word).collect());
    let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
    // SAFETY: the memory covers the shape, is aligned for these dtypes, and is never freed.
    unsafe { Tensor::from_raw("tensor", data.as_mut_ptr().cast(), dtype, Device::Cpu, &shape, None) }.unwrap()
}

/// Numbers of either sign, from 1/8 to 1/4.
fn noise(shape: &[usize]) -> Tensor<'static> {
    tensor(DType::Bf16, shape, |_| fastrand::u32(..) & 0x807f_807f | 0x3e00_3e00)
}

fn picks(shape: &[usize], keys: u32) -> Tensor<'static> {
    tensor(DType::I32, shape, |_| fastrand::u32(..keys))
}

fn decoding(heads: usize) -> Problem<'static> {
    let cache = noise(&[1, 8192, 1, 512]);
    let args = sparse_flash::Args {
        query: noise(&[1, 1, heads, 512]),
        key: cache,
        value: Some(cache),
        sparse_indices: picks(&[1, 1, 1, 2048], 8192),
        scale_value: 0.04,
        block_table: None,
        actual_seq_lengths_query: None,
        actual_seq_lengths_kv: None,
        query_rope: Some(noise(&[1, 1, heads, 64])),
        key_rope: Some(noise(&[1, 8192, 1, 64])),
        sparse_block_size: 1,
        layout_query: Layout::Bsnd,
        layout_kv: Layout::Bsnd,
        sparse_mode: 3,
        pre_tokens: i64::MAX,
        next_tokens: i64::MAX,
        attention_mode: 2,
        return_softmax_lse: false,
        sinks: None,
        skip_holes: None,
        key_dequant_scale: None,
        value_dequant_scale: None,
        kv_format: "",
    };
    Problem::SparseFlash(args.check().unwrap())
}

fn indexer(keys: usize) -> Problem<'static> {
    let args = indexer::Args {
        results: indexer::Results::Indices,
        query: noise(&[1, 1, 64, 128]),
        key: noise(&[1, keys, 1, 128]),
        weights: noise(&[1, 1, 64]),
        actual_seq_lengths_query: None,
        actual_seq_lengths_key: None,
        block_table: None,
        layout_query: Layout::Bsnd,
        layout_key: Layout::Bsnd,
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
    Problem::Indexer(args.check().unwrap())
}

fn indexer_gradient(queries: usize) -> Problem<'static> {
    let args = indexer_grad::Args {
        query: noise(&[1, queries, 64, 128]),
        key: noise(&[1, 8192, 1, 128]),
        dy: noise(&[1, queries, 1, 2048]),
        sparse_indices: picks(&[1, queries, 1, 2048], 8192),
        weights: noise(&[1, queries, 64]),
        actual_seq_lengths_query: None,
        actual_seq_lengths_key: None,
        layout: Layout::Bsnd,
        sparse_mode: 3,
        pre_tokens: i64::MAX,
        next_tokens: i64::MAX,
        cmp_ratio: 1,
    };
    Problem::IndexerGrad(args.check().unwrap())
}

fn hstu_backward(batch: usize, tokens: usize, heads: usize, causal: bool) -> Problem<'static> {
    let [grad, q, k, v] = [(); 4].map(|()| noise(&[batch * tokens, heads, 64]));
    let offsets = tensor(DType::I32, &[batch + 1], |at| (at * tokens) as u32);
    let args = hstu::Args {
        grad: Some(grad),
        need_drab: true,
        q,
        k,
        v,
        seq_offset_q: offsets,
        seq_offset_k: offsets,
        max_seqlen_q: tokens as i64,
        max_seqlen_k: tokens as i64,
        rab: None,
        mask: None,
        alpha: 0.125,
        scale: 0.0,
        causal,
        num_context: None,
        num_target: None,
        target_group_size: 1,
        max_attn_len: 0,
        min_full_attn_seq_len: 0,
        contextual_seq_len: 0,
    };
    Problem::Hstu(args.check().unwrap())
}

/// e4m3 without NaN, and its scales in blocks of 128 x 128.
fn fp8([count, rows, columns]: [usize; 3]) -> (Tensor<'static>, Option<Tensor<'static>>) {
    let scales = tensor(DType::F32, &[count, rows / 128, columns / 128], |_| 1e-4_f32.to_bits());
    (tensor(DType::F8E4M3, &[count, rows, columns], |_| fastrand::u32(..) & 0xfefe_fefe), Some(scales))
}

fn prompt(tokens: usize) -> Problem<'static> {
    let (weight, scale) = fp8([1, 7168, 7168]);
    let args = linear::Args { x: noise(&[tokens, 1, 7168]), weight, scale, bias: None, transposed: false };
    Problem::Linear(args.check().unwrap())
}

fn one_token(picks: usize) -> Problem<'static> {
    let ((gate_up, gate_up_scale), (down, down_scale)) = (fp8([picks, 4096, 7168]), fp8([picks, 7168, 2048]));
    let args = experts::Args {
        x: noise(&[1, 7168]),
        topk_ids: tensor(DType::I32, &[1, picks], |at| at as u32),
        topk_weights: noise(&[1, picks]),
        gate_up,
        down,
        gate_up_scale,
        down_scale,
        gate_up_bias: None,
        down_bias: None,
        activation: "silu",
        limit: None,
        grad: None,
    };
    Problem::Experts(args.check().unwrap())
}

/// Each item goes to the worker that is free first.
fn makespan(workers: usize, items: &[Duration]) -> Duration {
    let mut busy = vec![Duration::ZERO; workers.max(1)];
    items.iter().for_each(|&item| *busy.iter_mut().min().expect("a worker") += item);
    busy.into_iter().max().expect("a worker")
}

struct Simulation {
    time: Duration,
    /// The same plan's time on one core.
    work: Duration,
    /// What both include for checks, planning and set-up.
    serial: Duration,
    phases: usize,
}

/// Each item counts with its best time, as one interruption would otherwise hold up all the cores.
fn simulate(problem: &Problem, cores: usize) -> Simulation {
    let outputs: Vec<_> = problem.outputs().iter().map(|spec| tensor(spec.dtype, &spec.shape, |_| 0)).collect();
    let (phases, mut serial) = (RefCell::new(Vec::<(usize, Vec<Duration>)>::new()), Duration::MAX);
    let began = Instant::now();
    for _ in (0..).take_while(|&run| run < RUNS || began.elapsed() < PATIENCE) {
        let (phase, in_phases) = (Cell::new(0), Cell::new(Duration::ZERO));
        let stopwatch = |workers, items: &[Duration]| {
            let (start, mut phases) = (Instant::now(), phases.borrow_mut());
            match phases.get_mut(phase.replace(phase.get() + 1)) {
                Some((_, best)) => best.iter_mut().zip(items).for_each(|(best, &item)| *best = item.min(*best)),
                None => phases.push((workers, items.to_vec())),
            }
            in_phases.set(in_phases.get() + items.iter().sum::<Duration>() + start.elapsed());
        };
        let (threads, start) = (Threads::timed(cores, &stopwatch), Instant::now());
        mie_cpu::run(problem, &outputs, mie_cpu::selected_isa().unwrap(), Precision::Exact, &threads).unwrap();
        serial = serial.min(start.elapsed() - in_phases.get());
    }
    let mut phases = phases.into_inner();
    phases.retain(|(_, items)| !items.is_empty());
    Simulation {
        time: serial + phases.iter().map(|(workers, items)| makespan(*workers, items)).sum::<Duration>(),
        work: serial + phases.iter().flat_map(|(_, items)| items).sum::<Duration>(),
        serial,
        phases: phases.len(),
    }
}

fn main() {
    fastrand::seed(0);
    let rows = [
        ("sparse flash, one sequence decoding, 16 heads", decoding(16)),
        ("the same, 128 heads", decoding(128)),
        ("indexer, one sequence decoding, 65536 keys", indexer(65536)),
        ("indexer gradient, 128 queries", indexer_gradient(128)),
        ("the same, 512 queries", indexer_gradient(512)),
        ("HSTU backward, 8 histories of 2048, 4 heads", hstu_backward(8, 2048, 4, false)),
        ("the same, causal", hstu_backward(8, 2048, 4, true)),
        ("linear, FP8 of 7168 x 7168, 256 tokens", prompt(256)),
        ("experts, FP8, one token's 8 of V3.2's size", one_token(8)),
    ];
    println!(
        "| Speed-up on ideal cores | 1 core, ms | {} | The last, items alone | Its phases |",
        CORES.map(|n| n.to_string()).join(" | ")
    );
    println!("| --- |{}", " --: |".repeat(CORES.len() + 3));
    for (name, problem) in &rows {
        let many = CORES.map(|cores| simulate(problem, cores));
        // Short items find quiet moments more easily than one long one, which must not count as a gain.
        let one = simulate(problem, 1);
        let best = many.iter().chain([&one]).min_by_key(|plan| plan.work).expect("a plan");
        let gain = |alone: Duration, time| format!("{:.1}x", alone.div_duration_f64(time));
        let gains = many.each_ref().map(|plan| gain(best.work, plan.time)).join(" | ");
        let [.., last] = &many;
        let items = gain(best.work - best.serial, last.time - last.serial);
        println!("| {name} | {:.2} | {gains} | {items} | {} |", best.work.as_secs_f64() * 1e3, last.phases);
    }
}
