//! The stand-in's files, and variants of them.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// A vendor package, with a `libcust_opapi.so` of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Package {
    /// MindIE-LLM's indexer, under the stock name.
    Mindie,
    /// vllm-ascend's indexer and sparse flash attention, under the stock names and with the stock prototypes.
    VllmAscend,
    /// MindSpeed's indexer and gradient, under the stock names.
    Mindspeed,
    /// MindIE-SD's four operators.
    Mindiesd,
    /// An older MindIE-SD, in which `aclnnBlockSparseAttention` is another operator. Calling it is a violation.
    OldMindiesd,
    /// CANN's compressor with its earlier prototype.
    EarlyCompressor,
    /// `aclnnHstuJaggedForward`.
    HstuForward,
    /// `aclnnHstuJaggedBackward`.
    HstuBackward,
}

impl Package {
    /// The packages whose names clash with nothing in CANN.
    pub const USUAL: [Self; 3] = [Self::Mindiesd, Self::HstuForward, Self::HstuBackward];

    /// The folder's name under `opp/vendors`.
    pub fn vendor(self) -> &'static str {
        match self {
            Self::Mindie => "custom_transformer",
            Self::VllmAscend => "vllm_ascend",
            Self::Mindspeed => "mindspeed",
            Self::Mindiesd => "aie_ascendc",
            Self::OldMindiesd => "old_aie_ascendc",
            Self::EarlyCompressor => "early_compressor",
            Self::HstuForward => "hstu_forward_v1",
            Self::HstuBackward => "hstu_backward_v1",
        }
    }
}

/// The makers' source tree of that month of 2026. The first three are roughly CANN 8.5, 9.0 and 9.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    January,
    March,
    /// Before the window's prototypes changed.
    June,
    /// The default.
    August,
    Later,
}

/// The operators that January's tree lacks, and the first release with each.
const ADDITIONS: [(&str, Release); 8] = [
    ("aclnnBlockSparseAttention", Release::March),
    ("aclnnBlockSparseAttentionV2", Release::June),
    ("aclnnBlockSparseAttentionV3", Release::August),
    ("aclnnLightningIndexerV2", Release::June),
    ("aclnnLightningIndexerV2Metadata", Release::June),
    ("aclnnSparseFlashMla", Release::June),
    ("aclnnSparseFlashMlaMetadata", Release::June),
    ("aclnnSparseFlashAttentionV2", Release::August),
];

/// The window's two entry points in June: each one's header, and its parameters before the final two.
const EARLY_WINDOW: [(&str, &str, usize); 2] = [
    ("aclnnSparseFlashMlaMetadata", "aclnn_sparse_flash_mla_metadata.h", 23),
    ("aclnnSparseFlashMla", "aclnn_sparse_flash_mla.h", 32),
];

/// A folder shaped like a CANN installation.
#[derive(Clone, Debug)]
pub struct Installation {
    home: PathBuf,
    release: Release,
}

impl Installation {
    /// The installation that has every operator. It has no `config.ini`, so no package is active by default.
    pub fn complete() -> Self {
        Self { home: env!("STANDIN_HOME").into(), release: Release::August }
    }

    /// A copy in the new or empty folder `home` that lacks both calls of each named operator (`aclnnCast`), or a single
    /// first call (`aclnnCastGetWorkspaceSize`). It shares its runtime, and so its journal, with every other copy.
    pub fn without(home: &Path, operators: &[&str]) -> io::Result<Self> {
        copy_without(Self::complete().home(), home, operators)?;
        Ok(Self { home: home.to_owned(), ..Self::complete() })
    }

    /// A copy in the new or empty folder `home` with that release's operators and headers. Its rules apply in a process
    /// that has its [`Self::environment`].
    pub fn of_release(home: &Path, release: Release) -> io::Result<Self> {
        let missing: Vec<_> = ADDITIONS.iter().filter(|(_, first)| *first > release).map(|(name, _)| *name).collect();
        let copy = Self { release, ..Self::without(home, &missing)? };
        for (name, file, count) in EARLY_WINDOW.into_iter().filter(|_| release == Release::June) {
            let (path, parameters) = (home.join("include/aclnnop").join(file), "const aclTensor *x, ".repeat(count));
            fs::remove_file(&path)?;
            fs::write(path, format!("aclnnStatus {name}GetWorkspaceSize({parameters}uint64_t *, aclOpExecutor **);"))?;
        }
        Ok(copy)
    }

    /// Moves this copy's stock operators to `libopapi_transformer.so`, as recent releases do.
    pub fn split_stock_library(&self) -> io::Result<()> {
        let libraries = self.home.join("lib64");
        fs::rename(libraries.join("libopapi.so"), libraries.join("libopapi_transformer.so"))?;
        fs::copy(libraries.join("libgraph.so"), libraries.join("libopapi.so")).map(drop)
    }

    /// Writes this copy's `config.ini`.
    pub fn set_load_priority(&self, packages: &[Package]) -> io::Result<()> {
        let vendors: Vec<_> = packages.iter().map(|package| package.vendor()).collect();
        fs::write(self.home.join("opp/vendors/config.ini"), format!("load_priority={}\n", vendors.join(",")))
    }

    /// The value for `ASCEND_HOME_PATH`.
    pub fn home(&self) -> &Path {
        &self.home
    }

    /// An entry for `ASCEND_CUSTOM_OPP_PATH`.
    pub fn package(&self, package: Package) -> PathBuf {
        self.home.join("opp/vendors").join(package.vendor())
    }

    /// The variables with which a child process finds this installation and the given packages, in that order.
    pub fn environment(&self, packages: &[Package]) -> [(&'static str, OsString); 5] {
        let custom = env::join_paths(packages.iter().map(|&package| self.package(package)));
        [
            ("ASCEND_HOME_PATH", self.home.clone().into()),
            ("ASCEND_OPP_PATH", self.home.join("opp").into()),
            ("ASCEND_CUSTOM_OPP_PATH", custom.expect("the path holds no colon")),
            ("LD_LIBRARY_PATH", self.home.join("lib64").into()),
            ("CANN_STANDIN_RELEASE", format!("{:?}", self.release).into()),
        ]
    }
}

fn copy_without(from: &Path, to: &Path, operators: &[&str]) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (source, target) = (entry.path(), to.join(entry.file_name()));
        if source.is_dir() {
            copy_without(&source, &target, operators)?;
        } else if source.ends_with("libopapi.so") || source.ends_with("libcust_opapi.so") {
            let mut library = fs::read(source)?;
            for operator in operators {
                hide_symbol(&mut library, operator);
                hide_symbol(&mut library, &format!("{operator}GetWorkspaceSize"));
            }
            fs::write(target, library)?;
        } else {
            symlink(source, target)?;
        }
    }
    Ok(())
}

/// Misspells the name in the library's string tables, which saves linking a library for each variant.
fn hide_symbol(library: &mut [u8], symbol: &str) {
    for string in library.split_mut(|&byte| byte == 0).filter(|string| *string == symbol.as_bytes()) {
        string[0] = b'_';
    }
}
