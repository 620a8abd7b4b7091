//! A package's kernel replaces CANN's, so its wrapper is the one to call, and only through its own prototype.

use std::fs;

use ascend_launch::cases::{attention, caches, diffusion, hstu, indexer};
use ascend_launch::{BF16, F32, Place, vary};
use cann_standin::{Installation, Package, chip};
use mie_ops::{MIE_BACKEND_UNAVAILABLE, MIE_INVALID_ARGUMENT, MIE_UNSUPPORTED};

use crate::support::{Device, in_environment, support, with_indexer, without};

#[test]
fn a_package_with_canns_prototype_is_called_in_its_place() {
    in_environment(
        || with_indexer("", &[Package::Mindiesd, Package::VllmAscend, Package::Mindie]),
        || {
            let device = Device::new(chip::A5);
            let package = |case| device.check(&case, Place::Device).unwrap().package;
            assert_eq!(package(vary!(indexer::V1, |m| indexer::serving(m))), "vllm_ascend");
            assert_eq!(package(vary!(attention::FLASH, |m| attention::serving(m))), "vllm_ascend");
            assert_eq!(package(vary!(indexer::V2, |m| indexer::padded(m), cmp_ratio = 3)), "stock");
            assert_eq!(package(vary!(indexer::GRAD, |m| indexer::gradient(m))), "stock");
            // CANN's wrapper would hand the package's kernel an input that it does not have.
            let sinks = vary!("vendors/vllm_ascend, and", |m| attention::serving(m), sinks = m.random(F32, &[4]));
            device.check_refused(&sinks, MIE_BACKEND_UNAVAILABLE);
        },
    );
}

#[test]
fn a_package_with_another_prototype_is_named() {
    let packages = [Package::Mindie, Package::Mindspeed, Package::OldMindiesd];
    in_environment(
        || without(&["aclnnLightningIndexerV2"]).environment(&packages).into(),
        || {
            let device = Device::new(chip::A2);
            for (case, ending) in [
                (vary!("vendors/custom_transformer, and", |m| indexer::serving(m)), "INDEXER=mindie"),
                (vary!("declares 17 arguments, but we pass 16", |m| indexer::gradient(m)), "INDEXER=mindspeed"),
                (vary!("vendors/old_aie_ascendc, and", |m| diffusion::block_sparse(m)), "off the path"),
            ] {
                let message = device.check_refused(&case, MIE_BACKEND_UNAVAILABLE);
                assert!(message.ends_with(ending), "{message}");
            }
            device.check(&vary!(attention::FLASH, |m| attention::serving(m)), Place::Device);
        },
    );
}

#[test]
fn the_header_chooses_between_the_compressors_two_prototypes() {
    in_environment(
        || with_indexer("", &[Package::EarlyCompressor]),
        || {
            let case = vary!("Compressor", |m| caches::compressor(m, &[2, 6]), seqused = m.ints(&[6, 5]));
            assert_eq!(Device::new(chip::A3).check(&case, Place::Device).unwrap().package, "early_compressor");
        },
    );
}

#[test]
fn the_second_indexer_is_another_kernel_and_serves_meanwhile() {
    in_environment(
        || with_indexer("", &[Package::Mindie]),
        || drop(Device::new(chip::A2).check(&vary!(indexer::V2, |m| indexer::serving(m)), Place::Device)),
    );
}

#[test]
fn a_chosen_indexer_behind_another_is_refused() {
    in_environment(
        || with_indexer("mindie", &[Package::VllmAscend, Package::Mindie]),
        || {
            let case = vary!("declares 15 arguments, but we pass 11", |m| indexer::serving(m));
            let message = Device::new(chip::A2).check_refused(&case, MIE_BACKEND_UNAVAILABLE);
            assert!(message.ends_with("or set MIE_OPS_ASCEND_INDEXER=stock"), "{message}");
        },
    );
}

#[test]
fn a_prototype_that_cannot_be_established_is_refused() {
    let variables = || {
        let copy = without(&[]);
        let in_package = |package, path| copy.package(package).join("op_api").join(path);
        fs::remove_dir_all(copy.home().join("include")).unwrap();
        fs::remove_dir_all(in_package(Package::HstuBackward, "include")).unwrap();
        fs::write(in_package(Package::VllmAscend, "lib/libcust_opapi.so"), "not a library").unwrap();
        let header = in_package(Package::HstuForward, "include/aclnnop/aclnn_hstu_jagged_forward.h");
        let changed = fs::read_to_string(&header).unwrap().replace("double", "float");
        // The copy's headers are links to the original's.
        fs::remove_file(&header).and_then(|()| fs::write(&header, changed)).unwrap();
        copy.environment(&[Package::HstuForward, Package::HstuBackward, Package::VllmAscend]).into()
    };
    in_environment(variables, || {
        let device = Device::new(chip::A2);
        for case in [
            vary!("this CANN's aclnnSparseFlashMla cannot be called: its arguments vary", |m| attention::window(m)),
            vary!("hstu_backward_v1/op_api/include declares them", |m| hstu::backward(m, hstu::forward)),
            vary!("declares argument 13 as float, but we pass double", |m| hstu::forward(m)),
            vary!("vendors/vllm_ascend, and", |m| attention::serving(m)),
        ] {
            device.check_refused(&case, MIE_BACKEND_UNAVAILABLE);
        }
        device.standin.set_chip(chip::A3);
        let compressor =
            vary!("aclnnCompressor cannot be called: its arguments vary", |m| caches::compressor(m, &[2, 6]));
        device.check_refused(&compressor, MIE_BACKEND_UNAVAILABLE);
        device.check(&vary!(diffusion::BLOCK, |m| diffusion::block_sparse(m)), Place::Device);
    });
}

#[test]
fn a_question_asked_before_a_package_joins_settles_nothing() {
    in_environment(
        || with_indexer("", &[]),
        || {
            assert!(support(Some("npu_sparse_flash_attention")).unwrap().ends_with("/lib64/libopapi.so"));
            let package = Installation::complete().package(Package::VllmAscend);
            // SAFETY: no other thread of this process reads the environment.
            unsafe { std::env::set_var("ASCEND_CUSTOM_OPP_PATH", package) };
            Device::new(chip::A2).check(&vary!(attention::FLASH, |m| attention::serving(m)), Place::Device);
        },
    );
}

#[test]
fn mindies_indexer_runs_when_it_comes_first() {
    in_environment(
        || with_indexer("mindie", &[Package::Mindiesd, Package::Mindie, Package::VllmAscend]),
        || {
            let device = Device::new(chip::A2);
            let package = |case| device.check(&case, Place::DeviceUntidy).unwrap().package;
            assert_eq!(package(vary!(indexer::V1, |m| indexer::serving(m))), "mindie");
            assert_eq!(package(vary!(indexer::GRAD, |m| indexer::gradient(m))), "stock");
            for case in [
                vary!("returns no values", |m| indexer::padded(m)),
                vary!("cmp_ratio is 3, but the mindie indexer needs 1", |m| indexer::padded(m), cmp_ratio = 3),
                vary!("needs at most 2048", |m| indexer::serving(m), selected_count = 3072),
                vary!("head count of 32, but Ascend needs 64", |m| indexer::padded_with(m, BF16, 32, 40)),
            ] {
                device.check_refused(&case, MIE_UNSUPPORTED);
            }
        },
    );
}

#[test]
fn mindspeeds_indexer_runs_when_it_comes_first() {
    in_environment(
        || with_indexer("mindspeed", &[Package::Mindiesd, Package::Mindspeed, Package::Mindie]),
        || {
            let device = Device::new(chip::A3);
            assert!(device.check_all(indexer::for_mindspeed()).iter().all(|launch| launch.package == "mindspeed"));
            let case = vary!(
                "with TND keys the mindspeed indexer takes no cmp_residual",
                |m| indexer::packed(m),
                cmp_ratio = 2,
                cmp_residual = m.ints(&[1; 3])
            );
            device.check_refused(&case, MIE_UNSUPPORTED);
        },
    );
}

/// The package's own dependency on CANN offers a symbol of that name.
#[test]
fn a_chosen_package_is_never_replaced_by_stock() {
    in_environment(
        || with_indexer("mindspeed", &Package::USUAL),
        || {
            let case = vary!("add MindSpeed's indexer package", |m| indexer::serving(m));
            Device::new(chip::A2).check_refused(&case, MIE_BACKEND_UNAVAILABLE);
        },
    );
}

#[test]
fn a_bad_choice_of_indexer_fails_the_indexer_alone() {
    in_environment(
        || with_indexer("fastest", &[]),
        || {
            let device = Device::new(chip::A2);
            device.check_refused(
                &vary!("MIE_OPS_ASCEND_INDEXER is 'fastest'", |m| indexer::serving(m)),
                MIE_INVALID_ARGUMENT,
            );
            device.check(&vary!(attention::FLASH, |m| attention::serving(m)), Place::Device);
        },
    );
}
