//! The makers' own wrappers and tiling judge our launches. `make test-ascend` fetches them and runs these tests.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use ascend_launch::cases::{self, attention, indexer};
use ascend_launch::{Case, Failure, Place, Workspace, sweep, vary};
use cann_standin::{Installation, chip};
use mie_ops::{MIE_BACKEND_UNAVAILABLE, MIE_UNSUPPORTED};

use crate::support::{Device, Variables, in_environment, support};

const SEEDS: u64 = 2000;

/// Words of each limit that the manual gives for these entry points.
const LIMITS: [(&str, &[&str]); 6] = [
    (
        "LightningIndexer",
        &[
            "has dtype",
            "head size of",
            "at most 64",
            "key has a head count",
            "block size of",
            "cmp_ratio is",
            "at most 8192",
            "a multiple of 1024",
        ],
    ),
    (
        "SparseFlashAttention",
        &[
            "has dtype",
            "query has a head size",
            "query_rope has a head size",
            "key has a head count",
            "at most 128",
            "a power of two on",
            "the same tensor",
            "a power of two up to 128",
            "a multiple of 16",
            "a multiple of sparse_block_size",
            "sinks is given",
            "no statistics",
        ],
    ),
    ("LaserAttention", &["has dtype", "head size of", "a multiple of 256", "255 padding keys", "atten_mask is given"]),
    ("LaPreprocess", &["bfloat16 or float16", "of query", "head size of", "head count of", "at least 1"]),
    ("SparseBlockEstimate", &["has dtype", "sparse_size is", "stride is", "at most 131072", "row_sparse is"]),
    ("AdaBlockSparseAttention", &["has dtype", "sparse_size is", "at most 256", "at most 512", "batch size of"]),
];

/// The stand-in behind both real packages.
fn with_makers(indexer: &str) -> Variables {
    let folder = PathBuf::from(env::var_os("MAKERS_FOLDER").expect("tests/ascend/run.sh names the folder"));
    let standin = Installation::complete();
    let joined = |paths: [PathBuf; 2]| env::join_paths(paths).unwrap();
    let mut variables = Variables::from(standin.environment(&[]));
    variables.extend([
        ("ASCEND_CUSTOM_OPP_PATH", joined([folder.join("vllm_ascend"), folder.join("mindiesd")])),
        ("LD_LIBRARY_PATH", joined([standin.home().join("lib64"), folder.join("lib")])),
        ("MIE_OPS_ASCEND_INDEXER", indexer.into()),
    ]);
    variables
}

/// Whether the launch went to the makers' code. The stand-in's own operators accept anything meanwhile.
fn reaches_makers(device: &Device, case: &Case, is_untidy: bool) -> Result<bool, Failure> {
    device.standin.reset();
    device.standin.set_computing(false);
    let outcome = case.at(Place::Unbacked { is_untidy }).launch(&device.stream, Some(&Workspace::unbacked()));
    device.standin.assert_clean();
    outcome.map(|()| device.standin.launches().iter().any(|launch| launch.name == format!("aclnn{}", case.expected)))
}

#[test]
#[ignore = "needs the makers' packages"]
fn every_variant_that_they_hold_is_accepted() {
    in_environment(
        || with_makers(""),
        || {
            let device = Device::new(chip::A2);
            for (entry, _) in LIMITS {
                let cases: Vec<Case> = cases::for_a2().into_iter().filter(|case| case.expected == entry).collect();
                assert!(!cases.is_empty(), "{entry}");
                for (case, is_untidy) in cases.iter().flat_map(|case| [(case, false), (case, true)]) {
                    assert_eq!(reaches_makers(&device, case, is_untidy), Ok(true), "{entry}");
                }
            }
        },
    );
}

#[test]
#[ignore = "needs the makers' packages"]
fn they_reject_no_random_call_that_we_let_through() {
    in_environment(
        || with_makers(""),
        || {
            let device = Device::new(chip::A2);
            let (mut accepted, mut refusals) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, Vec<_>>::new());
            let mut rejections = Vec::new();
            for (seed, case) in (0..SEEDS).flat_map(|seed| sweep::draw(seed).map(|case| (seed, case))) {
                device.standin.set_chip(if seed % 2 == 0 { chip::A2 } else { chip::A3 });
                match reaches_makers(&device, &case, seed % 3 == 0) {
                    Ok(has_reached) => *accepted.entry(case.expected).or_default() += u64::from(has_reached),
                    Err((MIE_UNSUPPORTED, message)) => refusals.entry(case.expected).or_default().push(message),
                    Err((_, message)) => rejections.push(format!("seed {seed}: {message}")),
                }
            }
            assert!(rejections.is_empty(), "{} rejected:\n{}", rejections.len(), rejections.join("\n"));
            for (entry, limits) in LIMITS {
                let (accepted, refusals) = (accepted[entry], &refusals[entry]);
                println!("aclnn{entry}: of {SEEDS} calls, {accepted} accepted and {} refused by us", refusals.len());
                assert!(accepted > SEEDS / 4, "too few calls reach {entry}");
                for words in limits {
                    assert!(refusals.iter().any(|message| message.contains(words)), "{entry}: none is past '{words}'");
                }
            }
        },
    );
}

#[test]
#[ignore = "needs the makers' packages"]
fn vllm_ascends_indexer_is_not_taken_for_mindies() {
    in_environment(
        || with_makers("mindie"),
        || {
            let device = Device::new(chip::A2);
            let case = vary!("declares 15 arguments, but we pass 11", |m| indexer::serving(m));
            let message = device.check_refused(&case, MIE_BACKEND_UNAVAILABLE);
            assert!(message.ends_with("or set MIE_OPS_ASCEND_INDEXER=stock"), "{message}");
            assert!(support(Some("npu_sparse_flash_attention")).unwrap().ends_with("/libcust_opapi.so"));
            assert_eq!(reaches_makers(&device, &vary!(attention::FLASH, |m| attention::serving(m)), false), Ok(true));
        },
    );
}
