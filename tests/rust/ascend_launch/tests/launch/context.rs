//! What a context asks for beside a stream and memory: repeatable sums, and launches that come later.

use std::{ptr, thread};

use ascend_launch::cases::{attention, diffusion, indexer, training};
use ascend_launch::{Call, Place, last_error, vary};
use cann_standin::chip;
use mie_ops::*;

use crate::support::{Device, in_environment, usual};

fn deferred(device: &Device, call: &Call) -> *mut mie_launch {
    let mut launch = ptr::null_mut();
    call.launch_with(&device.stream, Some(&device.workspace), |context| context.deferred = &raw mut launch).unwrap();
    assert!(!launch.is_null() && device.standin.launches().is_empty());
    launch
}

#[test]
fn the_gradient_is_told_to_be_deterministic() {
    in_environment(usual, || {
        let device = Device::new(chip::A2);
        let call = vary!("", |m| indexer::gradient(m)).at(Place::Device);
        let launch = |flag| call.launch_with(&device.stream, Some(&device.workspace), |c| c.deterministic = flag);
        for (flag, received) in [(0, "false"), (1, "true")] {
            launch(flag).unwrap();
            let kernel = device.standin.launches().into_iter().rfind(|launch| launch.workspace_size > 0);
            assert_eq!(kernel.unwrap().argument("deterministic").value, received);
        }
        assert_eq!(launch(2).unwrap_err().0, MIE_INVALID_ARGUMENT);
    });
}

#[test]
fn the_950_has_no_deterministic_block_sparse_gradient() {
    in_environment(usual, || {
        let device = Device::new(chip::A5);
        let call = vary!("", |m| training::shaped_blocks(m, 1, [64, 128])).at(Place::Device);
        let refusal = call.launch_with(&device.stream, Some(&device.workspace), |context| context.deterministic = 1);
        assert!(matches!(refusal, Err((MIE_UNSUPPORTED, message)) if message.contains("deterministic")));
    });
}

#[test]
fn a_deferred_call_runs_on_another_thread() {
    in_environment(usual, || {
        let device = Device::new(chip::A2);
        let case = vary!("", |m| diffusion::block_sparse(m));
        let call = case.at(Place::DeviceUntidy);
        let (launch, standin) = (deferred(&device, &call).expose_provenance(), &device.standin);
        thread::scope(|scope| {
            scope.spawn(|| {
                standin.set_device(0);
                // SAFETY: the call made it, and it is used once.
                assert_eq!(unsafe { mie_launch_run(ptr::with_exposed_provenance_mut(launch)) }, MIE_OK);
            });
        });
        device.stream.synchronize().unwrap();
        case.assert_equals_cpu(&call);
        device.standin.assert_clean();
    });
}

#[test]
fn a_deferred_call_that_is_discarded_or_fails_leaks_nothing() {
    in_environment(usual, || {
        let device = Device::new(chip::A2);
        let call = vary!("", |m| attention::window(m)).at(Place::DeviceUntidy);
        // SAFETY: each launch is null or fresh from a call, and is used once.
        unsafe {
            mie_launch_discard(deferred(&device, &call));
            device.standin.assert_clean();
            device.standin.fail_function("aclnnSparseFlashMlaMetadata", 507_015);
            assert_eq!(mie_launch_run(deferred(&device, &call)), MIE_DEVICE_ERROR);
            assert!(last_error().contains("aclnnSparseFlashMlaMetadata failed with status 507015"));
            device.standin.assert_clean();
            mie_launch_discard(ptr::null_mut());
            assert_eq!(mie_launch_run(ptr::null_mut()), MIE_INVALID_ARGUMENT);
        }
    });
}
