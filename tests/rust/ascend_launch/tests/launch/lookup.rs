//! Which file each entry point comes from, and what happens when there is none.

use ascend_launch::cases::{attention, diffusion, hstu, indexer, norm};
use ascend_launch::{BF16, Place, vary};
use cann_standin::{Installation, Package, chip};
use mie_ops::{MIE_BACKEND_UNAVAILABLE, MIE_INVALID_ARGUMENT, MIE_UNSUPPORTED};

use crate::support::{Device, Variables, in_environment, operators, own_folder, support, usual, without};

fn with_indexer(choice: &str, packages: &[Package]) -> Variables {
    let mut variables = Variables::from(Installation::complete().environment(packages));
    variables.push(("MIE_OPS_ASCEND_INDEXER", choice.into()));
    variables
}

#[test]
fn without_cann_only_the_ascend_backend_is_lost() {
    in_environment(Vec::new, || {
        for query in [None, Some("la")] {
            let (status, message) = support(query).unwrap_err();
            assert!(status == MIE_BACKEND_UNAVAILABLE && message.contains("libascendcl.so"), "{message}");
            assert!(message.contains("ASCEND_HOME_PATH is not set"), "{message}");
        }
        vary!("", |m| indexer::serving(m)).at(Place::Cpu).run_on_cpu().unwrap();
    });
}

#[test]
fn the_home_folder_is_enough_to_find_cann() {
    let home = || vec![("ASCEND_HOME_PATH", Installation::complete().home().into())];
    in_environment(home, || {
        let libraries = Installation::complete().home().join("lib64");
        let description = support(None).unwrap();
        for file in ["libascendcl.so", "libnnopbase.so", "libopapi.so"] {
            assert!(description.contains(libraries.join(file).to_str().unwrap()), "{description}");
        }
        Device::new(chip::A2).check(&vary!(indexer::V1, |m| indexer::serving(m)), Place::Device);
    });
}

#[test]
fn support_names_each_operators_file_or_the_obstacle() {
    in_environment(usual, || {
        let device = Device::new(chip::A2);
        for operator in operators() {
            let detail = support(Some(operator)).unwrap();
            assert!(detail.starts_with("aclnn") && detail.ends_with("opapi.so"), "{detail}");
        }
        assert!(support(Some("la")).unwrap().ends_with("/aie_ascendc/op_api/lib/libcust_opapi.so"));
        assert!(support(None).unwrap().starts_with("chip: Ascend910B3 (Ascend A2)\nindexer: stock\n"));
        device.standin.set_chip(chip::A5);
        assert_eq!(support(Some("la")).unwrap_err().0, MIE_UNSUPPORTED);
        assert!(support(Some("adaln")).unwrap().starts_with("aclnnAdaLayerNormV2 in "));
    });
}

#[test]
fn a_missing_symbol_is_named_with_the_files_tried() {
    let missing = ["aclnnSparseFlashMlaMetadata", "aclnnLaserAttentionGetWorkspaceSize", "aclnnLightningIndexerV2"];
    in_environment(
        || without(&missing).environment(&[Package::Mindiesd, Package::HstuForward]).into(),
        || {
            let device = Device::new(chip::A2);
            let (stock, package) = ("lib64/libopapi.so", "opp/vendors/aie_ascendc/op_api/lib/libcust_opapi.so");
            for (case, file) in [
                (vary!("aclnnSparseFlashMlaMetadata was not found", |m| attention::window(m)), stock),
                (vary!("aclnnLightningIndexerV2 was not found", |m| indexer::padded(m), cmp_ratio = 4), stock),
                (vary!("no aclnnLaserAttentionGetWorkspaceSize", |m| diffusion::laser(m)), package),
                (vary!("aclnnHstuJaggedBackward was not found", |m| hstu::backward(m, hstu::forward)), package),
            ] {
                let message = device.check_refused(&case, MIE_BACKEND_UNAVAILABLE);
                assert!(message.contains(own_folder().join(file).to_str().unwrap()), "{message}");
            }
            assert_eq!(support(Some("sliding_window_attention")).unwrap_err().0, MIE_BACKEND_UNAVAILABLE);
            device.check(&vary!(indexer::V1, |m| indexer::serving(m)), Place::Device);
        },
    );
}

#[test]
fn newer_versions_stand_in_for_missing_ones() {
    let missing =
        ["LightningIndexer", "SparseFlashAttention", "BlockSparseAttention", "BlockSparseAttentionV2", "AdaLayerNorm"];
    let missing = missing.map(|name| format!("aclnn{name}"));
    in_environment(
        || without(&missing.each_ref().map(String::as_str)).environment(&[Package::OldMindiesd]).into(),
        || {
            let device = Device::new(chip::A2);
            device.check_all(vec![
                vary!(indexer::V2, |m| indexer::serving(m)),
                vary!("SparseFlashAttentionV2", |m| attention::serving(m)),
                vary!("BlockSparseAttentionV3", |m| diffusion::block_sparse(m)),
                vary!(norm::V2, |m| norm::adaln(m)),
            ]);
            device.standin.set_chip(chip::A5);
            device.check(&vary!("BlockSparseAttentionV3", |m| diffusion::fp8(m)), Place::Device);
        },
    );
}

#[test]
fn split_libraries_and_config_ini_are_searched() {
    let variables = || {
        let installation = without(&[]);
        installation.split_stock_library().unwrap();
        installation.set_load_priority(&[Package::Mindie, Package::Mindiesd]).unwrap();
        installation.environment(&[]).into()
    };
    in_environment(variables, || {
        let device = Device::new(chip::A2);
        device.check(&vary!(indexer::V1, |m| indexer::serving(m)), Place::Device);
        device.check(&vary!("LaPreprocess", |m| diffusion::preprocess(m)), Place::Device);
        assert!(support(Some("layernorm")).unwrap().ends_with("/lib64/libopapi_transformer.so"));
    });
}

#[test]
fn a_package_may_join_the_path_later() {
    in_environment(
        || Installation::complete().environment(&[]).into(),
        || {
            assert!(support(Some("la")).unwrap_err().1.contains("no package is on the path"));
            // SAFETY: no other thread of this process reads the environment.
            unsafe { std::env::set_var("ASCEND_CUSTOM_OPP_PATH", Installation::complete().package(Package::Mindiesd)) };
            assert!(support(Some("la")).is_ok());
        },
    );
}

#[test]
fn packages_never_shadow_stock_names() {
    in_environment(
        || with_indexer("", &[Package::Mindie, Package::Mindspeed, Package::OldMindiesd]),
        || {
            let launches = Device::new(chip::A2).check_all(vec![
                vary!(indexer::V1, |m| indexer::serving(m)),
                vary!(diffusion::BLOCK, |m| diffusion::block_sparse(m)),
            ]);
            assert!(launches.iter().all(|launch| launch.package == "stock"));
        },
    );
}

#[test]
fn mindie_is_found_behind_the_other_packages() {
    in_environment(
        || with_indexer("mindie", &[Package::Mindiesd, Package::Mindspeed, Package::Mindie]),
        || {
            let device = Device::new(chip::A2);
            let package = |case| device.check(&case, Place::DeviceUntidy).unwrap().package;
            assert_eq!(package(vary!(indexer::V1, |m| indexer::serving(m))), "mindie");
            assert_eq!(package(vary!(indexer::GRAD, |m| indexer::gradient(m))), "stock");
            for case in [
                vary!("returns no values", |m| indexer::padded(m)),
                vary!("cmp_ratio is 2, but the mindie indexer needs 1", |m| indexer::padded(m), cmp_ratio = 2),
                vary!("needs at most 2048", |m| indexer::serving(m), selected_count = 3072),
                vary!("head count of 32, but Ascend needs 64", |m| indexer::padded_with(m, BF16, 32, 40)),
            ] {
                device.check_refused(&case, MIE_UNSUPPORTED);
            }
        },
    );
}

#[test]
fn mindspeed_is_found_behind_the_other_packages() {
    in_environment(
        || with_indexer("mindspeed", &[Package::Mindiesd, Package::Mindie, Package::Mindspeed]),
        || {
            let device = Device::new(chip::A3);
            assert!(device.check_all(indexer::for_mindspeed()).iter().all(|launch| launch.package == "mindspeed"));
            let case = vary!(
                "takes none with TND keys",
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
