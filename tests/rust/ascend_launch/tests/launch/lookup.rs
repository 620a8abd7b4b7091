//! Which file each entry point comes from, and what happens when there is none.

use ascend_launch::cases::{attention, diffusion, hstu, indexer, norm, weights};
use ascend_launch::{Place, vary};
use cann_standin::{Installation, Package, chip};
use mie_ops::{MIE_BACKEND_UNAVAILABLE, MIE_UNSUPPORTED};

use crate::support::{Device, in_environment, operators, own_folder, support, usual, without};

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
            // The compressor alone needs a later chip.
            device.standin.set_chip(if operator == "compressor" { chip::A3 } else { chip::A2 });
            let detail = support(Some(operator)).unwrap();
            assert!(detail.starts_with("aclnn") && detail.ends_with("opapi.so"), "{detail}");
        }
        device.standin.set_chip(chip::A2);
        let (status, message) = support(Some("attention")).unwrap_err();
        assert!(status == MIE_UNSUPPORTED && message.contains("torch_npu's"), "{message}");
        assert_eq!(support(Some("compressor")).unwrap_err().0, MIE_UNSUPPORTED);
        assert!(support(Some("sliding_window_attention")).unwrap().contains("; aclnnSparseFlashMlaMetadata in /"));
        assert!(support(Some("la")).unwrap().ends_with("/aie_ascendc/op_api/lib/libcust_opapi.so"));
        let (description, version) = (support(None).unwrap(), "runtime 0.0.standin, ops_transformer 0.0.standin");
        assert!(description.starts_with(&format!("chip: Ascend910B3 (Ascend A2)\nindexer: stock\nCANN: {version}\n")));
        assert!(description.contains("\nsmall operator: aclnnCast in /"), "{description}");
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
                (vary!("aclnnLightningIndexerV2 was not found", |m| indexer::padded(m), cmp_ratio = 3), stock),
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
        || without(&missing.each_ref().map(String::as_str)).environment(&[]).into(),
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
fn experts_need_only_the_entry_points_of_their_own_plan() {
    in_environment(
        || without(&["aclnnGroupedMatmulV5", "aclnnClippedSwiglu"]).environment(&[]).into(),
        || {
            let device = Device::new(chip::A2);
            device.check(&vary!(weights::EXPERTS, |m| weights::experts(m)), Place::Device);
            let kernels = device.standin.launches().into_iter().filter(|launch| launch.workspace_size > 0);
            let expected = ["MoeInitRoutingV3", "GroupedMatmulV4", "SwiGlu", "GroupedMatmulV4", weights::EXPERTS];
            assert_eq!(kernels.map(|launch| launch.name.replace("aclnn", "")).collect::<Vec<_>>(), expected);
            assert!(support(Some("experts")).unwrap().contains("; aclnnGroupedMatmulV4 in /"));
            let clipped =
                vary!("aclnnClippedSwiglu was not found", |m| weights::experts(m), limit = 7.0, has_limit = 1);
            device.check_refused(&clipped, MIE_BACKEND_UNAVAILABLE);
        },
    );
}

#[test]
fn split_libraries_and_config_ini_are_searched() {
    let variables = || {
        let installation = without(&[]);
        installation.split_stock_library().unwrap();
        installation.set_load_priority(&[Package::VllmAscend, Package::Mindiesd]).unwrap();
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
