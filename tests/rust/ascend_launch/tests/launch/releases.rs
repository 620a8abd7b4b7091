//! On every release of CANN, a call gives the CPU's result or is refused by us.

use ascend_launch::cases::{self, attention, indexer};
use ascend_launch::{BF16, Case, F32, Place, vary};
use cann_standin::{Release, chip};
use mie_ops::{MIE_BACKEND_UNAVAILABLE, MIE_UNSUPPORTED};

use crate::support::{Device, in_environment, of_release};

/// Runs the variants of these entry points, and sees that those of the `missing` ones are refused.
fn check(device: &Device, present: &[&str], missing: &[&str]) {
    let of = |entries: &[&str]| -> Vec<Case> {
        cases::for_a2().into_iter().filter(|case| entries.contains(&case.expected)).collect()
    };
    assert!(of(present).iter().filter_map(|case| device.check(case, Place::Device)).count() >= present.len());
    for case in of(missing) {
        device.check_refused(&case, MIE_BACKEND_UNAVAILABLE);
    }
}

#[test]
fn january_needs_lengths_64_heads_and_plain_weights() {
    in_environment(
        || of_release(Release::January),
        || {
            let device = Device::new(chip::A2);
            check(&device, &[indexer::GRAD, "RainFusionAttention"], &[indexer::V2, "BlockSparseAttention"]);
            device.check(&vary!(indexer::V1, |m| indexer::padded_with(m, BF16, 5, 40)), Place::Device);
            for case in [
                vary!("CANN before 9.0 needs at most 2048", |m| indexer::serving(m), selected_count = 3072),
                vary!("weights has dtype float32", |m| indexer::padded(m), weights = m.random(F32, &[2, 3, 64])),
            ] {
                device.check_refused(&case, MIE_UNSUPPORTED);
            }
        },
    );
}

#[test]
fn march_needs_lengths_and_64_heads() {
    in_environment(
        || of_release(Release::March),
        || check(&Device::new(chip::A2), &[indexer::V1, indexer::GRAD, "BlockSparseAttention"], &[attention::MLA]),
    );
}

#[test]
fn junes_window_has_other_prototypes() {
    in_environment(
        || of_release(Release::June),
        || {
            let device = Device::new(chip::A2);
            check(&device, &[indexer::V2], &[attention::MLA]);
            let case = vary!("declares 32 arguments, but we pass 30", |m| attention::window(m));
            device.check_refused(&case, MIE_BACKEND_UNAVAILABLE);
            let unpadded = device.check(&vary!(indexer::GRAD, |m| indexer::gradient_with(m, 5, BF16)), Place::Device);
            assert_eq!(unpadded.unwrap().argument("query").value, "bf16[1,2,5,128]");
        },
    );
}

#[test]
fn august_rejects_a_list_that_padding_would_spoil() {
    in_environment(
        || of_release(Release::August),
        || {
            let device = Device::new(chip::A2);
            let call = vary!("", |m| attention::picked_window(m, 143)).at(Place::Device);
            let (_, message) = call.launch(&device.stream, Some(&device.workspace)).unwrap_err();
            assert!(message.contains("no kernel for this number of indices"), "{message}");
            assert_eq!(device.standin.launches(), []);
        },
    );
}

#[test]
fn the_larger_metadata_of_later_releases_is_found_once() {
    in_environment(
        || of_release(Release::Later),
        || {
            let device = Device::new(chip::A2);
            let attempts = |case: &Case| {
                assert_eq!(device.check(case, Place::Device).unwrap().argument("metadata").value, "i32[2048]");
                device.standin.calls().iter().filter(|name| name.ends_with("MetadataGetWorkspaceSize")).count()
            };
            let indexer = vary!(indexer::V2, |m| indexer::paged(m));
            let window = vary!(attention::MLA, |m| attention::window(m));
            assert_eq!([&indexer, &window, &indexer, &window].map(attempts), [2, 2, 1, 1]);
            check(&device, &[indexer::V2, attention::MLA], &[]);
            device.check(&vary!(attention::MLA, |m| attention::picked_window(m, 3)), Place::Device);
        },
    );
}
