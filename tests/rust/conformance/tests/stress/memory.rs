//! Allocations that fail, by force or under a cap on the address space, and memory that stays flat.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering};

use mie_conformance::{
    Array, Call, Case, DType, OPERATORS, Operator, Size, Threads, divisible_case, in_own_process, last_error,
};
use mie_ops::{MIE_INVALID_ARGUMENT, MIE_OK, MIE_OUT_OF_MEMORY};

/// Allocations that abort on failure, such as messages, are smaller. A larger one grows with the input, or is the call.
const GROWING_BYTES: usize = 4096;

static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);

thread_local! {
    /// How many growing allocations this thread is granted before one fails.
    static GRANTS: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Rationed;

// SAFETY: forwards to the system allocator, or reports failure.
unsafe impl GlobalAlloc for Rationed {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= GROWING_BYTES
            && GRANTS.replace(GRANTS.get().and_then(|left| left.checked_sub(1))) == Some(0)
        {
            return std::ptr::null_mut();
        }
        LIVE_BYTES.fetch_add(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Rationed = Rationed;

/// A thread keeps its scratch between calls, so only a new one is sure to allocate.
fn on_new_thread<T: Send>(call: &Call, body: impl FnOnce(&Call) -> T + Send) -> T {
    struct Lent<'a>(&'a Call);
    // SAFETY: the owner waits below while the other thread uses the call.
    unsafe impl Send for Lent<'_> {}
    let lent = Lent(call);
    std::thread::scope(|scope| scope.spawn(move || body({ lent }.0)).join().unwrap())
}

/// Fails each growing allocation of a call in turn, and gives their number.
fn fail_each_allocation(case: &Case) -> usize {
    let threads = || Threads::Lent(3, &Threads::backwards);
    let (call, name) = (Call::new(case), case.operator.name);
    let bits = call.results(threads());
    let fails_after = |grants: usize, call: &Call| {
        call.clear_outputs();
        GRANTS.set(Some(grants));
        let status = call.run(threads());
        if GRANTS.take().is_some() {
            assert_eq!(status, MIE_OK);
            return false;
        }
        // A worker that sets itself up leaves its items to the others. The first is never one of those.
        if status == MIE_OK && grants > 0 {
            assert!(call.written() == bits, "{name} differs without allocation {grants}");
            return true;
        }
        assert_eq!(status, MIE_OUT_OF_MEMORY, "allocation {grants} of {name}");
        assert!(last_error().contains("out of memory"));
        call.assert_refused_cleanly();
        assert!(call.results(threads()) == bits, "the next call differs");
        true
    };
    (0..).take_while(|&grants| on_new_thread(&call, |call| fails_after(grants, call))).count()
}

#[test]
fn a_failed_allocation_is_a_status_and_the_next_call_works() {
    for operator in OPERATORS.iter() {
        let cases = [
            divisible_case(operator, 0).0,
            Case::draw(operator, Size::Crowded, 0),
            Case::draw(operator, Size::Crowded, 1),
        ];
        let failures: usize = cases.iter().map(fail_each_allocation).sum();
        // The row passes need little scratch or none.
        let has_scratch =
            !["la_preprocess", "adaln", "adaln_v2", "layernorm", "apply_top_k_top_p_custom"].contains(&operator.name);
        assert!(failures > 0 || !has_scratch, "{} allocated nothing", operator.name);
    }
    let mut wide_norm = Case::new(Operator::named("layernorm"));
    wide_norm.set("input", Array::new(DType::Bf16, &[2, 5000], &[1.0, 2.0, 4.0])).set("normalized_shape", &[5000][..]);
    wide_norm.set("weight", Array::expanded(DType::Bf16, &[5000], 2.0));
    assert!(fail_each_allocation(&wide_norm) > 0);
    let mut wide_sampler = Case::new(Operator::named("apply_top_k_top_p_custom"));
    let logits = || Array::new(DType::F32, &[2, 5000], &[1.0, 2.0, 4.0]);
    wide_sampler.set("logits", logits()).set("k", Array::new(DType::I32, &[2], &[3.0])).set("out", logits());
    assert!(fail_each_allocation(&wide_sampler) > 0);
}

/// A line of `/proc/self/status`, in bytes.
fn process_bytes(name: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    1024 * line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
}

/// Runs `body` while the address space can grow by only a MiB, less than a thread's stack.
fn with_address_space_capped<T>(body: impl FnOnce() -> T) -> T {
    let mut original = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: it fills in the struct.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut original) }, 0);
    // SAFETY: it reads the struct.
    let set = |limit: libc::rlimit| assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    set(libc::rlimit { rlim_cur: process_bytes("VmSize") + (1 << 20), ..original });
    let result = body();
    set(original);
    result
}

/// Otherwise glibc holds address space in reserve, and serves large requests from it.
const NO_RESERVE: &[(&str, &str)] = &[("MALLOC_ARENA_MAX", "1"), ("MALLOC_MMAP_THRESHOLD_", "65536")];

#[test]
fn scratch_past_an_address_space_cap_is_a_status() {
    in_own_process(NO_RESERVE, || {
        const KEYS: usize = 1 << 20;
        let mut case = Case::new(Operator::named("lightning_indexer"));
        case.set("query", Array::new(DType::F32, &[1, 1, 1, 1], &[1.0]))
            .set("key", Array::expanded(DType::F32, &[1, KEYS, 1, 1], 1.0))
            .set("weights", Array::new(DType::F32, &[1, 1, 1], &[1.0]))
            .set("sparse_count", KEYS);
        let call = Call::new(&case);
        assert_eq!(with_address_space_capped(|| call.run(Threads::Own(1))), MIE_OUT_OF_MEMORY);
        call.assert_refused_cleanly();
        let in_order: Vec<u8> = (0..KEYS as i32).flat_map(i32::to_ne_bytes).collect();
        assert!(call.results(Threads::Own(1))[0] == in_order);
    });
}

#[test]
fn a_call_finishes_alone_when_no_thread_can_be_started() {
    in_own_process(NO_RESERVE, || {
        let call = Call::new(&divisible_case(Operator::named("la"), 0).0);
        let bits = call.results(Threads::Lent(2, &Threads::backwards));
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let before = threads();
        call.clear_outputs();
        assert_eq!(with_address_space_capped(|| call.run(Threads::Own(2))), MIE_OK);
        assert!(call.written() == bits);
        assert_eq!(threads(), before);
        assert!(call.results(Threads::Own(2)) == bits);
        assert!(threads() > before, "the pool was not started once it could be");
    });
}

#[test]
fn a_hundred_thousand_calls_leave_memory_flat() {
    in_own_process(&[], || {
        let tiny = |operator| (0..5).map(move |seed| Call::new(&Case::draw(operator, Size::Tiny, seed)));
        let valid: Vec<_> = OPERATORS.iter().flat_map(tiny).collect();
        let invalid: Vec<_> = OPERATORS.iter().map(|operator| Call::without_outputs(&Case::new(operator), 0)).collect();
        let threaded = Call::new(&divisible_case(Operator::named("npu_sparse_flash_attention"), 0).0);
        // The pool's queue takes and frees a block of this size at most as it goes.
        let (queue_bytes, rounds) = (4096, 100_000usize.div_ceil(valid.len()));
        let round = |number: usize| {
            if number.is_multiple_of(50) {
                assert_eq!(threaded.run(Threads::Own(2)), MIE_OK);
            }
            assert!(valid.iter().all(|call| call.run(Threads::Default) == MIE_OK));
            assert!(invalid.iter().all(|call| call.run(Threads::Default) == MIE_INVALID_ARGUMENT));
        };
        let usage = || (process_bytes("RssAnon"), LIVE_BYTES.load(Ordering::Relaxed));
        (0..100).for_each(round);
        let before = usage();
        (0..rounds).for_each(round);
        let after = usage();
        assert!(after.0 <= before.0 + (256 << 10) && after.1 <= before.1 + queue_bytes, "{before:?} became {after:?}");
    });
}
