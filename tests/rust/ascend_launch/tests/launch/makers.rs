//! The makers' own wrappers and tiling judge our launches. `make test-ascend` fetches them and runs these tests.

use std::env;
use std::path::PathBuf;

use ascend_launch::cases::{self, attention, indexer, weights};
use ascend_launch::{Case, Failure, Place, Workspace, sweep, vary};
use cann_standin::{Installation, chip};
use mie_ops::{MIE_BACKEND_UNAVAILABLE, MIE_UNSUPPORTED};

use crate::support::{Device, Variables, in_environment, support};

const SEEDS: u64 = 2000;

/// Words of each limit that the manual gives for these entry points.
const LIMITS: &[(&str, &[&str])] = &[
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
    ("QuantLightningIndexer", &["needs int8", "needs float16", "at most 64", "at most 2048", "return_value is"]),
    ("QuantLightningIndexerV2", &["cmp_ratio is 3", "cmp_ratio is 4", "at most 2048", "block size of"]),
    ("KvQuantSparseFlashAttention", &["needs int8", "at most 16", "a power of two", "no statistics"]),
    (
        "SparseFlashMla",
        &[
            "has dtype",
            "head size of",
            "a power of two",
            "block size of",
            "ori_win_left is",
            "needs 4",
            "needs 128",
            "at most 1024",
        ],
    ),
    ("MoeInitRoutingV3", &["at most 1024", "picks", "at most 65535"]),
    ("BlockSparseAttention", &["has dtype", "64 or 128", "a multiple of 128"]),
    ("LaserAttention", &["has dtype", "head size of", "a multiple of 256", "255 padding keys", "atten_mask is given"]),
    (
        "LaPreprocess",
        &[
            "bfloat16 or float16",
            "of query",
            "head size of",
            "head count of",
            "at least 1",
            "at most 244",
            "at most 734",
            "2^24",
        ],
    ),
    ("SparseBlockEstimate", &["has dtype", "sparse_size is", "stride is", "at most 131072", "row_sparse is"]),
    ("AdaBlockSparseAttention", &["has dtype", "sparse_size is", "at most 256", "at most 240", "batch size of"]),
];

/// vllm-ascend's window takes compressed rows only in lists, and of two lengths. CANN's later releases take more.
const LIMITS_OF_ONE_RELEASE: &[&str] = &["only compiles SWA and CSA", "cmp_topk must be in [0, 512, 1024]"];

/// The entry points that each pair of releases holds beside MindIE-SD's own, some under other names.
const EARLIER: &[&str] = &[
    "LightningIndexer",
    "QuantLightningIndexer",
    "SparseFlashAttention",
    "KvQuantSparseFlashAttention",
    "MoeInitRoutingV3",
];
const LATER: &[&str] = &[
    "QuantLightningIndexerV2",
    "SparseFlashAttention",
    "KvQuantSparseFlashAttention",
    "SparseFlashMla",
    "BlockSparseAttention",
];
const MINDIESD: &[&str] = &["LaserAttention", "LaPreprocess", "SparseBlockEstimate", "AdaBlockSparseAttention"];

/// The stand-in behind two real packages, whose folders start with `prefix`, and the one that forwards to them.
fn with_makers(prefix: &str, indexer: &str) -> Variables {
    let folder = PathBuf::from(env::var_os("MAKERS_FOLDER").expect("tests/ascend/run.sh names the folder"));
    let packages = [format!("{prefix}vllm_ascend"), format!("{prefix}mindiesd"), "renamed".into()];
    let standin = Installation::complete();
    let mut variables = Variables::from(standin.environment(&[]));
    variables.extend([
        ("ASCEND_CUSTOM_OPP_PATH", env::join_paths(packages.map(|package| folder.join(package))).unwrap()),
        ("LD_LIBRARY_PATH", env::join_paths([standin.home().join("lib64"), folder.join("lib")]).unwrap()),
        // The later MindIE-SD names no library that would load it.
        ("LD_PRELOAD", folder.join("lib/libmakers_host.so").into()),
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
    match outcome {
        Err((_, message)) if LIMITS_OF_ONE_RELEASE.iter().any(|words| message.contains(words)) => Ok(false),
        outcome => outcome.map(|()| device.standin.launches().iter().any(|launch| launch.package == "makers")),
    }
}

fn every_variant_is_accepted(device: &Device, entry: &str) {
    let last_launch = if entry == "MoeInitRoutingV3" { weights::EXPERTS } else { entry };
    let cases: Vec<Case> = cases::for_a2().into_iter().filter(|case| case.expected == last_launch).collect();
    let calls = cases.iter().flat_map(|case| [false, true].map(|is_untidy| reaches_makers(device, case, is_untidy)));
    assert!(calls.collect::<Result<Vec<_>, _>>().unwrap().contains(&true), "{entry}");
}

fn no_random_call_is_rejected(device: &Device, entry: &'static str, limits: &[&str]) {
    let (mut accepted, mut refusals, mut rejections) = (0, Vec::new(), Vec::new());
    for seed in 0..SEEDS {
        device.standin.set_chip(if seed % 2 == 0 { chip::A2 } else { chip::A3 });
        match reaches_makers(device, &sweep::draw(entry, seed), seed % 3 == 0) {
            Ok(has_reached) => accepted += u64::from(has_reached),
            Err((MIE_UNSUPPORTED, message)) => refusals.push(message),
            Err((_, message)) => rejections.push(format!("seed {seed}: {message}")),
        }
    }
    println!("aclnn{entry}: of {SEEDS} calls, {accepted} accepted and {} refused by us", refusals.len());
    assert!(rejections.is_empty(), "{} rejected:\n{}", rejections.len(), rejections.join("\n"));
    assert!(accepted > SEEDS / 8, "too few calls reach {entry}");
    for words in limits {
        assert!(refusals.iter().any(|message| message.contains(words)), "{entry}: none is past '{words}'");
    }
}

fn accept_all_that_we_let_through(prefix: &str, held: &[&str]) {
    in_environment(
        || with_makers(prefix, ""),
        || {
            let device = Device::new(chip::A2);
            for (entry, limits) in LIMITS.iter().filter(|(entry, _)| held.contains(entry) || MINDIESD.contains(entry)) {
                no_random_call_is_rejected(&device, entry, limits);
                every_variant_is_accepted(&device, entry);
            }
        },
    );
}

#[test]
#[ignore = "needs the makers' packages"]
fn the_earlier_packages_accept_all_that_we_let_through() {
    accept_all_that_we_let_through("", EARLIER);
}

#[test]
#[ignore = "needs the makers' packages"]
fn the_later_packages_accept_all_that_we_let_through() {
    accept_all_that_we_let_through("later_", LATER);
}

#[test]
#[ignore = "needs the makers' packages"]
fn vllm_ascends_indexer_is_not_taken_for_mindies() {
    in_environment(
        || with_makers("", "mindie"),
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
