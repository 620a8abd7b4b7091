//! Many callers at once, forked children, and workers that panic.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;

use mie_conformance::{
    Array, Call, Case, DType, OPERATORS, Operator, Size, Task, Threads, divisible_case, in_own_process, last_error,
};
use mie_ops::{MIE_INTERNAL_ERROR, MIE_INVALID_ARGUMENT};

#[test]
fn sixteen_callers_at_once_get_the_same_bits_as_one() {
    const CALLERS: usize = 16;
    let alone = OPERATORS.each_ref().map(|operator| {
        let (case, seed) = divisible_case(operator, 0);
        (Call::new(&case).results(Threads::Own(1)), seed)
    });
    let start = Barrier::new(CALLERS);
    let caller = |number: usize| {
        // Every operator is run by several callers, beside others.
        let chosen = (number..number + 4).map(|at| at % OPERATORS.len());
        let draw = |at: usize| Case::draw(&OPERATORS[at], Size::Large, alone[at].1);
        let calls: Vec<_> = chosen.map(|at| (Call::new(&draw(at)), &alone[at].0)).collect();
        let failing = Call::without_outputs(&Case::new(&OPERATORS[number]), 0);
        start.wait();
        assert_eq!(failing.run(Threads::Default), MIE_INVALID_ARGUMENT);
        for threads in [Threads::Default, Threads::Own(4), Threads::Lent(2, &Threads::spawn)] {
            assert!(calls.iter().all(|(call, bits)| call.results(threads) == **bits));
        }
        assert!(last_error().starts_with(&format!("{}:", OPERATORS[number].name)), "another thread's message");
    };
    std::thread::scope(|scope| (0..CALLERS).for_each(|number| drop(scope.spawn(move || caller(number)))));
}

/// A work-stealing pool runs other jobs on a thread that waits, and those may call the library too.
#[test]
fn a_callback_may_call_the_library() {
    let [outer, inner] =
        ["la", "hstu_attention_backward"].map(|name| Call::new(&divisible_case(Operator::named(name), 0).0));
    let [outer_bits, inner_bits] = [&outer, &inner].map(|call| call.results(Threads::Own(1)));
    let agreed = Cell::new(0);
    let nesting = |count: usize, task: Task| {
        for index in 0..count {
            task(index);
            agreed.set(agreed.get() + usize::from(inner.results(Threads::Own(2)) == inner_bits));
        }
    };
    assert!(outer.results(Threads::Lent(2, &nesting)) == outer_bits);
    assert!(agreed.get() >= 2);
}

/// Whether `body` finishes without a panic in a forked child. A child that hangs is ended by an alarm.
fn passes_in_fork(body: impl FnOnce()) -> bool {
    // SAFETY: the child runs `body` and exits at once, and the parent waits for it.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(120);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = 0;
        libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}

#[test]
fn a_forked_child_and_its_child_get_the_same_bits() {
    in_own_process(&[], || {
        let calls = OPERATORS.each_ref().map(|operator| Call::new(&divisible_case(operator, 0).0));
        let run_all = || calls.each_ref().map(|call| call.results(Threads::Own(4)));
        let bits = run_all();
        assert!(!passes_in_fork(|| panic!("a control: failures do reach the parent")));
        assert!(passes_in_fork(|| {
            assert!(run_all() == bits);
            assert!(std::fs::read_dir("/proc/self/task").unwrap().count() > 1, "the child started no pool");
            assert!(passes_in_fork(|| assert!(run_all() == bits)));
        }));
        assert!(run_all() == bits);
    });
}

/// The callback breaks the caller's side of the contract: it changes the block table after the library has checked it.
/// The workers' own bounds checks then panic.
#[test]
fn a_panic_in_a_worker_is_a_status_and_the_next_call_works() {
    let mut case = Case::new(Operator::named("npu_lightning_indexer"));
    case.set("query", Array::new(DType::Bf16, &[1, 4, 16, 64], &[1.0, -0.5, 0.25]))
        .set("key", Array::new(DType::Bf16, &[4, 512, 1, 64], &[0.5, 1.0, -1.0, 2.0, 0.0]))
        .set("weights", Array::new(DType::Bf16, &[1, 4, 16], &[1.0]))
        .set("actual_seq_lengths_key", Array::new(DType::I32, &[1], &[2048.0]))
        .set("block_table", Array::new(DType::I32, &[1, 4], &[3.0, 1.0, 0.0, 2.0]));
    let call = Call::new(&case);
    let bits = call.results(Threads::Own(1));
    // SAFETY: the call keeps the description.
    let table = unsafe { *call.input("block_table") };
    // SAFETY: the table has four entries, and no worker is running.
    let set_last_page = |page: i32| unsafe {
        table.data.wrapping_byte_add(table.byte_offset as usize).cast::<i32>().add(3).write_volatile(page)
    };

    for parallel_for in [Threads::spawn, Threads::backwards] {
        let corrupting = |count: usize, task: Task| {
            set_last_page(4);
            parallel_for(count, task);
            set_last_page(2);
        };
        assert_eq!(call.run(Threads::Lent(4, &corrupting)), MIE_INTERNAL_ERROR);
        assert!(last_error().starts_with("npu_lightning_indexer: internal error: "), "{}", last_error());
        assert!(call.results(Threads::Lent(4, &parallel_for)) == bits);
    }
}
