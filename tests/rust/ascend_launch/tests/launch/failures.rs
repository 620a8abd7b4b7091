//! Whatever fails, nothing leaks and the next call works.

use ascend_launch::cases::{self, attention, indexer};
use ascend_launch::{Place, vary};
use cann_standin::chip;
use mie_ops::{MIE_DEVICE_ERROR, MIE_INVALID_ARGUMENT, MIE_OUT_OF_MEMORY};

use crate::support::{Device, in_environment, usual};

#[test]
fn a_failure_at_any_step_leaks_nothing() {
    in_environment(usual, || {
        let device = Device::new(chip::A2);
        for case in cases::for_a2() {
            let call = case.at(Place::DeviceUntidy);
            for step in 0.. {
                device.standin.reset();
                device.standin.set_computing(false);
                device.standin.fail_step(step);
                let outcome = call.launch(&device.stream, Some(&device.workspace));
                device.standin.assert_clean();
                if device.standin.failure_pending() {
                    assert!(outcome.is_ok() && step > 5, "{} made {step} steps: {outcome:?}", case.operator);
                    break;
                }
                let (status, message) = outcome.unwrap_err();
                assert!(status == MIE_DEVICE_ERROR && message.contains("injected failure"), "{message}");
            }
            device.standin.reset();
            device.stream.synchronize().unwrap();
        }
        device.check(&vary!(indexer::V1, |m| indexer::serving(m)), Place::Device);
    });
}

#[test]
fn a_rejection_carries_the_vendors_message_and_launches_nothing() {
    in_environment(usual, || {
        let device = Device::new(chip::A2);
        let call = vary!("", |m| indexer::serving(m)).at(Place::DeviceUntidy);
        device.standin.fail_function("aclnnLightningIndexerGetWorkspaceSize", 161_002);
        let (status, message) = call.launch(&device.stream, Some(&device.workspace)).unwrap_err();
        let start = "npu_lightning_indexer: aclnnLightningIndexerGetWorkspaceSize failed with status 161002: EZ161002";
        assert!(status == MIE_DEVICE_ERROR && message.starts_with(start), "{message}");
        assert_eq!(device.standin.launches(), []);
        device.standin.assert_clean();
    });
}

#[test]
fn when_every_guess_is_rejected_the_first_message_is_reported() {
    in_environment(usual, || {
        let device = Device::new(chip::A5);
        let case = vary!(attention::MLA, |m| attention::window(m));
        device.standin.fail_function("aclnnSparseFlashMlaGetWorkspaceSize", 161_002);
        let (_, message) = case.at(Place::Device).launch(&device.stream, Some(&device.workspace)).unwrap_err();
        let attempts = || device.standin.calls().iter().filter(|name| name.contains("MlaMetadataGet")).count();
        assert!(message.contains("injected failure") && attempts() == 4, "{} attempts: {message}", attempts());
        device.standin.assert_clean();
        device.check(&case, Place::Device);
        assert_eq!(attempts(), 1);
    });
}

#[test]
fn a_failing_allocation_is_out_of_memory_with_outputs_untouched() {
    in_environment(usual, || {
        let device = Device::new(chip::A2);
        for case in cases::for_a2() {
            let call = case.at(Place::DeviceUntidy);
            for request in 0.. {
                device.standin.reset();
                device.standin.set_computing(false);
                device.workspace.refused.set(Some(request));
                let Err((status, message)) = call.launch(&device.stream, Some(&device.workspace)) else {
                    assert!(request > 0 && request == device.workspace.requests.get());
                    break;
                };
                assert!(status == MIE_OUT_OF_MEMORY && message.contains("could not allocate"), "{message}");
                assert_eq!(device.standin.live().queued_tasks, 0);
                device.standin.assert_clean();
            }
            device.stream.synchronize().unwrap();
        }
        device.workspace.refused.set(None);
        device.check(&vary!(attention::MLA, |m| attention::window(m)), Place::Device);
    });
}

#[test]
fn a_context_or_a_thread_that_is_not_ready_gets_an_error() {
    in_environment(usual, || {
        let device = Device::new(chip::A2);
        let case = vary!("on device npu:0, but the calling thread's device is npu:1", |m| indexer::serving(m));
        let call = case.at(Place::Device);
        let (status, message) = call.launch(&device.stream, None).unwrap_err();
        assert!(status == MIE_INVALID_ARGUMENT && message.contains("no allocate callback"), "{message}");

        device.standin.set_device(1);
        let (status, message) = call.launch(&device.stream, Some(&device.workspace)).unwrap_err();
        assert!(status == MIE_INVALID_ARGUMENT && message.contains(case.expected), "{message}");
        device.standin.set_device(0);
        assert_eq!(device.standin.launches(), []);
        device.standin.assert_clean();
    });
}
