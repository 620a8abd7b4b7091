//! Finds each entry point in the library family whose signature we declare.
//!
//! One name can have several argument lists, and `dlsym` cannot tell them apart. So CANN's operators are never taken
//! from a vendor package, nor a package's from CANN.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use mie_core::{Error, Result};
use once_cell::sync::OnceCell;

use super::library::{Library, Opened, home_folder};
use crate::entry::{Entry, Provider};

const PACKAGE_LIBRARY: &str = "op_api/lib/libcust_opapi.so";

/// The two calls of an entry point, from one file.
pub(crate) struct Binding {
    pub(super) first_call: unsafe extern "C" fn(),
    pub(super) second_call: unsafe extern "C" fn(),
    /// The symbol and its file.
    pub description: String,
}

pub(crate) fn bind(entry: Entry) -> Result<&'static Binding> {
    static BINDINGS: [OnceCell<Result<Binding>>; Entry::COUNT] = [const { OnceCell::new() }; Entry::COUNT];
    // Plans probe CANN for optional variants, so its gaps are remembered. A package may yet be put on the path, as
    // importing one does.
    let binding = BINDINGS[entry as usize].get_or_try_init(|| match search(entry) {
        Err(error) if entry.provider() != Provider::Stock => Err(error),
        outcome => Ok(outcome),
    })?;
    binding.as_ref().map_err(Error::clone)
}

fn search(entry: Entry) -> Result<Binding> {
    let (symbol, provider) = (entry.symbol(), entry.provider());
    let mut tried = Vec::new();
    for library in if provider == Provider::Stock { stock_libraries() } else { package_libraries() } {
        match library.and_then(|library| bind_in(&library, symbol, provider)) {
            Ok(binding) => return Ok(binding),
            Err(reason) => tried.push(reason),
        }
    }
    if tried.is_empty() {
        tried.push("nothing, as no package is on the path".into());
    }
    let remedy = match provider {
        Provider::Stock => "it needs a CANN release that has it",
        Provider::Mindie => "add MindIE-LLM's package to ASCEND_CUSTOM_OPP_PATH",
        Provider::Mindspeed => "add MindSpeed's indexer package to ASCEND_CUSTOM_OPP_PATH",
        Provider::Mindiesd => "add MindIE-SD's package, mindiesd/ops/vendors/aie_ascendc, to ASCEND_CUSTOM_OPP_PATH",
        Provider::Rec => "add the HSTU v1 packages of RecSDK or ops-rec to ASCEND_CUSTOM_OPP_PATH",
    };
    Err(Error::BackendUnavailable(format!("{symbol} was not found: {remedy}. Tried {}", tried.join("; "))))
}

fn bind_in(library: &Library, symbol: &str, provider: Provider) -> std::result::Result<Binding, String> {
    let path = library.path.display();
    let find = |name: &str| {
        let found = if provider == Provider::Stock { library.symbol(name) } else { library.own_symbol(name) };
        found.ok_or_else(|| format!("{path}: no {name}"))
    };
    let (first, second) = (find(&format!("{symbol}GetWorkspaceSize"))?, find(symbol)?);
    if first.file != second.file {
        return Err(format!("{path}: the two calls come from {} and {}", first.file, second.file));
    }
    // Both packages export the indexer under one name. Only MindSpeed's has the gradient.
    let has_gradient = || find(Entry::MindspeedIndexerGrad.symbol()).is_ok();
    match provider {
        Provider::Mindie if has_gradient() => Err(format!("{path}: it has a gradient, so it is not MindIE-LLM's")),
        Provider::Mindspeed if !has_gradient() => Err(format!("{path}: it has no gradient, so it is not MindSpeed's")),
        _ => {
            let description = format!("{symbol} in {}", first.file);
            Ok(Binding { first_call: first.function, second_call: second.function, description })
        }
    }
}

/// The split libraries of recent releases, then the single one.
fn stock_libraries() -> Vec<Opened> {
    let is_split = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("libopapi_") && name.ends_with(".so")
    };
    let folder = home_folder().and_then(|folder| fs::read_dir(folder).ok());
    let mut split: Vec<PathBuf> =
        folder.into_iter().flatten().flatten().map(|file| file.path()).filter(is_split).collect();
    split.sort();
    split.iter().map(|path| Library::open(path)).chain([Library::of_cann("libopapi.so")]).collect()
}

/// The packages on `ASCEND_CUSTOM_OPP_PATH`, then those that `config.ini` activates.
fn package_libraries() -> Vec<Opened> {
    let custom = env::var_os("ASCEND_CUSTOM_OPP_PATH").unwrap_or_default();
    let mut packages: Vec<PathBuf> = env::split_paths(&custom).filter(|path| !path.as_os_str().is_empty()).collect();
    if let Some(opp) = env::var_os("ASCEND_OPP_PATH").filter(|opp| !opp.is_empty()) {
        let vendors = Path::new(&opp).join("vendors");
        let config = fs::read_to_string(vendors.join("config.ini")).unwrap_or_default();
        packages.extend(load_priority(&config).map(|vendor| vendors.join(vendor)));
    }
    packages.iter().map(|package| open_package(&package.join(PACKAGE_LIBRARY))).collect()
}

fn load_priority(config: &str) -> impl Iterator<Item = &str> {
    let vendors = config.lines().find_map(|line| line.trim().strip_prefix("load_priority="));
    vendors.unwrap_or_default().split(',').map(str::trim).filter(|vendor| !vendor.is_empty())
}

/// Like torch_npu, runs no code that another user could have put there.
fn open_package(path: &Path) -> Opened {
    let owner = fs::metadata(path).map_err(|error| format!("{}: {error}", path.display()))?.uid();
    // SAFETY: `geteuid` has no preconditions.
    if owner != 0 && owner != unsafe { libc::geteuid() } {
        return Err(format!("{}: it belongs to neither this user nor root", path.display()));
    }
    Library::open(path)
}

/// A line for each file in which operators are looked for.
pub(crate) fn describe_operator_files() -> Vec<String> {
    let describe = |kind: &str, library: Opened| match library {
        Ok(library) => format!("{kind}: {}", library.path.display()),
        Err(reason) => format!("{kind}, unusable: {reason}"),
    };
    let stock = stock_libraries().into_iter().map(|library| describe("operators", library));
    stock.chain(package_libraries().into_iter().map(|library| describe("package", library))).collect()
}

#[cfg(test)]
mod tests {
    use super::load_priority;

    #[test]
    fn load_priority_lists_vendors_in_order() {
        assert_eq!(load_priority("# note\r\nload_priority=b, a,\r\n").collect::<Vec<_>>(), ["b", "a"]);
        assert_eq!(load_priority("other=1").count(), 0);
    }
}
