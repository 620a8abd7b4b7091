//! The host's time for one call through the C ABI: `cargo bench -p ascend_launch`.
//!
//! The stand-in computes nothing here, but still locks, keeps descriptors and executors, and queues each launch. Its
//! time is included, so the figures are upper bounds on ours. They say nothing about what real CANN costs.

use std::time::Instant;

use ascend_launch::{Place, Workspace, cases};
use cann_standin::{Installation, Package, Standin, Stream};

const ROUNDS: usize = 501;
/// Few enough that most rounds fit in one time slice of a busy machine.
const CALLS: u32 = 20;

fn main() {
    let losses = ("MIE_OPS_ASCEND_KL_LOSS", "vendor".into());
    for (name, value) in Installation::complete().environment(&Package::USUAL).into_iter().chain([losses]) {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var(name, value) };
    }
    let standin = Standin::acquire();
    let (stream, workspace) = (Stream::create(), Workspace::default());
    let mut cases = cases::for_a2();
    // The first variant of each operator on each of its kernels.
    let mut seen = std::collections::HashSet::new();
    cases.retain(|case| seen.insert((case.operator, case.expected)));

    println!("Microseconds, median of {ROUNDS} rounds of {CALLS} calls\n");
    println!("{:28}{:32}{:>9}{:>10}{:>12}", "operator", "entry point", "launches", "per call", "per launch");
    for case in cases {
        let call = case.at(Place::Device);
        standin.reset();
        call.launch(&stream, Some(&workspace)).unwrap();
        stream.synchronize().unwrap();
        let launches = standin.launches().len();

        standin.set_computing(false);
        let mut rounds = [(); ROUNDS].map(|()| {
            let start = Instant::now();
            (0..CALLS).for_each(|_| call.launch(&stream, Some(&workspace)).unwrap());
            let elapsed = start.elapsed();
            stream.synchronize().unwrap();
            elapsed
        });
        rounds.sort();
        let per_call = rounds[ROUNDS / 2].as_secs_f64() * 1e6 / f64::from(CALLS);
        let per_launch = per_call / launches as f64;
        println!("{:28}aclnn{:27}{launches:9}{per_call:10.1}{per_launch:12.1}", case.operator, case.expected);
    }
}
