//! The files in which operators are looked for: CANN's own libraries, and the vendor packages on its path.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::library::{Library, Opened, home_folder};

/// The split libraries of recent releases, then the single one.
pub(super) fn stock_libraries() -> Vec<Opened> {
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

/// The library of each package on `ASCEND_CUSTOM_OPP_PATH`, then of those that `config.ini` activates.
pub(super) fn package_libraries() -> Vec<PathBuf> {
    let custom = env::var_os("ASCEND_CUSTOM_OPP_PATH").unwrap_or_default();
    let mut packages: Vec<PathBuf> = env::split_paths(&custom).filter(|path| !path.as_os_str().is_empty()).collect();
    if let Some(opp) = env::var_os("ASCEND_OPP_PATH").filter(|opp| !opp.is_empty()) {
        let vendors = Path::new(&opp).join("vendors");
        let config = fs::read_to_string(vendors.join("config.ini")).unwrap_or_default();
        packages.extend(load_priority(&config).map(|vendor| vendors.join(vendor)));
    }
    packages.iter().map(|package| package.join("op_api/lib/libcust_opapi.so")).collect()
}

fn setting<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix('='))
}

fn load_priority(config: &str) -> impl Iterator<Item = &str> {
    setting(config, "load_priority").unwrap_or_default().split(',').map(str::trim).filter(|vendor| !vendor.is_empty())
}

/// Like torch_npu, runs no code that another user could have put there.
pub(super) fn open_package(path: &Path) -> Opened {
    let owner = fs::metadata(path).map_err(|error| format!("{}: {error}", path.display()))?.uid();
    // SAFETY: `geteuid` has no preconditions.
    if owner != 0 && owner != unsafe { libc::geteuid() } {
        return Err(format!("{}: it belongs to neither this user nor root", path.display()));
    }
    Library::open(path)
}

/// The versions of the parts of CANN that we call, from the installation that holds `runtime`.
pub(crate) fn describe_version(runtime: &str) -> String {
    let home = Path::new(runtime).ancestors().nth(2).unwrap_or("".as_ref());
    let version = |part: &str| {
        // In some installations the libraries lie one folder deeper, under the name of the architecture.
        let files = ["share/info", "../share/info", ""].map(|folder| home.join(folder).join(part).join("version.info"));
        let text = files.iter().find_map(|file| fs::read_to_string(file).ok())?;
        Some(format!("{part} {}", setting(&text, "Version")?))
    };
    let known: Vec<String> =
        ["runtime", "opp", "ops_transformer", "ops_nn", "ops_math"].into_iter().filter_map(version).collect();
    if known.is_empty() { format!("no version.info under {}", home.display()) } else { known.join(", ") }
}

/// A line for each file in which operators are looked for, in the order of precedence.
pub(crate) fn describe_operator_files() -> Vec<String> {
    let describe = |kind: &str, library: Opened| match library {
        Ok(library) => format!("{kind}: {}", library.path.display()),
        Err(reason) => format!("{kind}, unusable: {reason}"),
    };
    let packages = package_libraries().into_iter().map(|path| describe("package", open_package(&path)));
    packages.chain(stock_libraries().into_iter().map(|library| describe("operators", library))).collect()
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
