//! Every operator and variant gives the CPU's result, or is refused.

use std::collections::BTreeSet;

use ascend_launch::cases::{self, attention, diffusion, indexer, training, weights};
use ascend_launch::{Place, vary};
use cann_standin::chip;
use mie_ops::MIE_UNSUPPORTED;

use crate::support::{Device, in_environment, operators, usual, with_indexer};

#[test]
fn the_cases_cover_every_operator() {
    let covered: BTreeSet<_> = cases::for_a2().iter().chain(&cases::for_950()).map(|case| case.operator).collect();
    assert_eq!(covered, operators().collect());
}

#[test]
fn every_variant_equals_the_cpu_on_an_a2() {
    in_environment(usual, || drop(Device::new(chip::A2).check_all(cases::for_a2())));
}

#[test]
fn the_950_gets_its_own_variants() {
    in_environment(usual, || drop(Device::new(chip::A5).check_all(cases::for_950())));
}

#[test]
fn empty_problems_are_only_filled() {
    in_environment(usual, || drop(Device::new(chip::A3).check_all(cases::empty())));
}

#[test]
fn the_vendors_kl_loss_runs_only_on_request() {
    in_environment(
        || with_indexer("", &[]),
        || {
            let (device, words) = (Device::new(chip::A2), "set MIE_OPS_ASCEND_KL_LOSS=vendor");
            device.check_refused(&vary!(words, |m| training::sparse_loss(m, &[1])), MIE_UNSUPPORTED);
            device.check_refused(&vary!(words, |m| training::dense_loss(m, &[1])), MIE_UNSUPPORTED);
        },
    );
}

#[test]
fn a_captured_call_replays() {
    in_environment(usual, || {
        let device = Device::new(chip::A3);
        let case = vary!("", |m| attention::sparse_window(m));
        let call = case.at(Place::DeviceUntidy);
        let graph = device.stream.capture(|| call.launch(&device.stream, Some(&device.workspace)).unwrap());
        device.stream.synchronize().unwrap();
        assert!(call.outputs_are_untouched());
        for _ in 0..2 {
            device.stream.replay(&graph);
            device.stream.synchronize().unwrap();
            case.assert_equals_cpu(&call);
        }
        device.standin.assert_clean();
    });
}

#[test]
fn limits_are_refused_before_any_launch() {
    in_environment(usual, || {
        let device = Device::new(chip::A2);
        for case in cases::refused_on_a2() {
            device.check_refused(&case, MIE_UNSUPPORTED);
        }
        device.standin.set_chip(chip::A5);
        for case in weights::refused_on_950().into_iter().chain(training::refused_on_950()) {
            device.check_refused(&case, MIE_UNSUPPORTED);
        }
        for (chip, case) in [
            (chip::A5, vary!("the chip is an Ascend 950, but aclnnLaserAttention", |m| diffusion::laser(m))),
            (chip::A5, vary!("aclnnRainFusionAttention runs only on Ascend A2, Ascend A3", |m| diffusion::rain(m))),
            (chip::A5, vary!("Ascend 950 needs 1", |m| attention::padded(m), sparse_block_size = 2)),
            (chip::FIRST_910, vary!("the chip is an Ascend 910, but", |m| indexer::serving(m))),
            (chip::FIRST_910, vary!("the chip is an Ascend 910, but", |m| weights::experts(m))),
            ("Ascend310P3", vary!("the chip is Ascend310P3", |m| indexer::serving(m))),
        ] {
            device.standin.set_chip(chip);
            device.check_refused(&case, MIE_UNSUPPORTED);
        }
    });
}
