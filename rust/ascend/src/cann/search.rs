//! Finds the library whose wrapper belongs to the kernel that CANN will run, and checks its prototype.
//!
//! CANN takes an operator's tiling and kernel from the first package that has its type, and from itself last, whichever
//! library's wrapper was called. So that package decides: we call its wrapper, or nothing.

use std::path::Path;

use mie_core::{Error, Result};
use once_cell::sync::OnceCell;

use super::headers::{self, Declaration};
use super::installation::{open_package, package_libraries, stock_libraries};
use super::library::{Library, Opened, Symbol};
use crate::entry::{Entry, Provider};
use crate::target::Release;

/// The two calls of an entry point, from one file.
#[derive(Clone)]
pub(crate) struct Binding {
    pub(super) first_call: unsafe extern "C" fn(),
    pub(super) second_call: unsafe extern "C" fn(),
    pub release: Release,
    /// The symbol and its file.
    pub description: String,
}

static BINDINGS: [OnceCell<Result<Binding>>; Entry::ALL.len()] = [const { OnceCell::new() }; Entry::ALL.len()];

pub(crate) fn bind(entry: Entry) -> Result<&'static Binding> {
    // Plans probe CANN for optional variants, so its gaps are remembered. A package may yet be put on the path, as
    // importing one does, unless it is there already with another form.
    let is_found = || entry.forms().any(|form| matches!(BINDINGS[form as usize].get(), Some(Ok(_))));
    let binding = BINDINGS[entry as usize].get_or_try_init(|| match search(entry) {
        Err(error) if entry.provider() != Provider::Stock && !is_found() => Err(error),
        outcome => Ok(outcome),
    })?;
    binding.as_ref().map_err(Error::clone)
}

/// What [`bind`] would give now. It settles nothing, since a question may come before the imports that change the path.
pub(crate) fn preview(entry: Entry) -> Result<Binding> {
    BINDINGS[entry as usize].get().cloned().unwrap_or_else(|| search(entry))
}

fn search(entry: Entry) -> Result<Binding> {
    let (symbol, provider) = (entry.symbol(), entry.provider());
    let mut tried = Vec::new();
    for path in package_libraries() {
        let library = open_package(&path);
        if let Some(held) = entry.sharing_a_kernel().find(|other| holds(&path, &library, other.symbol())) {
            return bind_in_package(library, entry).map_err(|reason| blocked(entry, &path, held, &reason));
        }
        tried.push(library.map_or_else(|reason| reason, |_| format!("{}: no {symbol}", path.display())));
    }
    if provider == Provider::Stock {
        let libraries = stock_libraries();
        let exports = |entry: Entry| libraries.iter().flatten().any(|library| library.symbol(entry.symbol()).is_some());
        for library in &libraries {
            let library = library.as_ref().map_err(String::clone);
            match library.and_then(|library| calls(library, entry, Library::symbol)) {
                Ok(calls) => {
                    return checked(calls, entry, Release::judge(exports), entry.needs_header()).map_err(|reason| {
                        Error::BackendUnavailable(format!("this CANN's {symbol} cannot be called: {reason}"))
                    });
                }
                Err(reason) => tried.push(reason),
            }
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

/// CANN uses a package's kernels even if we cannot load its wrappers.
fn holds(path: &Path, library: &Opened, symbol: &str) -> bool {
    match library {
        Ok(library) => library.own_symbol(symbol).is_some(),
        Err(_) => Declaration::find(&headers::folder_of(path), symbol).is_some(),
    }
}

fn bind_in_package(library: Opened, entry: Entry) -> std::result::Result<Binding, String> {
    // The releases' limits are those of CANN's own kernels.
    checked(calls(&library?, entry, Library::own_symbol)?, entry, Release::Later, true)
}

fn calls(
    library: &Library,
    entry: Entry,
    look_up: fn(&Library, &str) -> Option<Symbol>,
) -> std::result::Result<[Symbol; 2], String> {
    let (path, symbol) = (library.path.display(), entry.symbol());
    let find = |name: &str| look_up(library, name).ok_or_else(|| format!("{path}: no {name}"));
    let (first, second) = (find(&format!("{symbol}GetWorkspaceSize"))?, find(symbol)?);
    if first.file != second.file {
        return Err(format!("{path}: the two calls come from {} and {}", first.file, second.file));
    }
    Ok([first, second])
}

/// A call through the wrong prototype corrupts memory.
fn checked(
    [first, second]: [Symbol; 2],
    entry: Entry,
    release: Release,
    needs_header: bool,
) -> std::result::Result<Binding, String> {
    let (symbol, folder) = (entry.symbol(), headers::folder_of(first.file.as_ref()));
    match Declaration::find(&folder, symbol) {
        Some(declaration) => declaration.difference(entry).map_or(Ok(()), Err)?,
        None if needs_header => {
            return Err(format!("its arguments vary, and no header under {} declares them", folder.display()));
        }
        None => {}
    }
    let description = format!("{symbol} in {}", first.file);
    Ok(Binding { first_call: first.function, second_call: second.function, release, description })
}

/// The package with the library `path` has the kernel behind `held`, which `entry` would run too.
fn blocked(entry: Entry, path: &Path, held: Entry, reason: &str) -> Error {
    let declaration = Declaration::find(&headers::folder_of(path), held.symbol());
    let fits = |other: &Entry| {
        let is_rival = other.symbol() == entry.symbol() && other.provider() != entry.provider();
        is_rival && declaration.as_ref().is_some_and(|declaration| declaration.difference(*other).is_none())
    };
    let choice = Entry::ALL.into_iter().find(fits).and_then(|other| other.provider().indexer_build());
    let choice = choice.map(|build| format!(", or set MIE_OPS_ASCEND_INDEXER={}", build.name())).unwrap_or_default();
    Error::BackendUnavailable(format!(
        "{} cannot be called: CANN would run the kernel of the package {}, and {reason}. \
         Take that package off the path{choice}",
        entry.symbol(),
        path.ancestors().nth(3).unwrap_or(path).display(),
    ))
}
