//! Shared libraries, opened for good: the vendor's keep threads and exit handlers, so none is ever closed.

use std::ffi::{CStr, OsStr, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library as Handle, RTLD_LAZY, RTLD_LOCAL};

/// A file, or why it could not be had.
pub(super) type Opened = Result<Library, String>;

pub(super) struct Library {
    handle: ManuallyDrop<Handle>,
    pub path: PathBuf,
}

pub(super) struct Symbol {
    /// Its real prototype is the user's to know.
    pub function: unsafe extern "C" fn(),
    /// The file that defines it, which may be a dependency of the library that was asked.
    pub file: String,
}

/// CANN's folder of libraries.
pub(super) fn home_folder() -> Option<PathBuf> {
    std::env::var_os("ASCEND_HOME_PATH").filter(|home| !home.is_empty()).map(|home| Path::new(&home).join("lib64"))
}

/// The folder that a library was loaded from.
///
/// # Safety
/// `handle` came from `dlopen`.
unsafe fn origin(handle: *mut c_void) -> PathBuf {
    let mut folder = [0u8; libc::PATH_MAX as usize + 1];
    // SAFETY: the request writes one path, and nothing on failure.
    unsafe { libc::dlinfo(handle, libc::RTLD_DI_ORIGIN, folder.as_mut_ptr().cast()) };
    OsStr::from_bytes(CStr::from_bytes_until_nul(&folder).unwrap_or_default().to_bytes()).into()
}

impl Library {
    pub fn open(path: &Path) -> Opened {
        Self::open_with(path, 0)
    }

    fn open_with(path: &Path, flags: i32) -> Opened {
        // SAFETY: runs the initialisers of a library that the user's environment names as part of CANN.
        match unsafe { Handle::open(Some(path), RTLD_LAZY | RTLD_LOCAL | flags) } {
            Ok(handle) => {
                let handle = handle.into_raw();
                // SAFETY: the handle is fresh from `dlopen`.
                let (folder, handle) = unsafe { (origin(handle), ManuallyDrop::new(Handle::from_raw(handle))) };
                // A bare name was the loader's to resolve.
                let is_bare = path.parent() == Some("".as_ref());
                Ok(Self { handle, path: if is_bare { folder.join(path) } else { path.into() } })
            }
            Err(error) => Err(error.to_string()),
        }
    }

    /// One of CANN's own libraries. A copy that the process already uses comes first, since the caller's stream and
    /// memory belong to it; then the one under `ASCEND_HOME_PATH`; then the loader's choice.
    pub fn of_cann(name: &str) -> Opened {
        if let Ok(loaded) = Self::open_with(name.as_ref(), libc::RTLD_NOLOAD) {
            return Ok(loaded);
        }
        let at_home =
            home_folder().map_or(Err("ASCEND_HOME_PATH is not set".into()), |home| Self::open(&home.join(name)));
        at_home.or_else(|first| Self::open(name.as_ref()).map_err(|second| format!("{first}; {second}")))
    }

    pub fn symbol(&self, name: &str) -> Option<Symbol> {
        // SAFETY: every name that is asked for is a function's. `dladdr` fills in a plain struct, whose file name lives
        // as long as the library.
        unsafe {
            let function = (*self.handle.get::<Option<unsafe extern "C" fn()>>(name.as_bytes()).ok()?)?;
            let mut info: libc::Dl_info = std::mem::zeroed();
            let is_known = libc::dladdr(function as *const c_void, &mut info) != 0 && !info.dli_fname.is_null();
            is_known.then(|| Symbol { function, file: CStr::from_ptr(info.dli_fname).to_string_lossy().into() })
        }
    }

    /// [`Self::symbol`] without the dependencies: a vendor package loads CANN's operators, which have the same names.
    pub fn own_symbol(&self, name: &str) -> Option<Symbol> {
        let own = self.path.canonicalize().ok()?;
        self.symbol(name).filter(|symbol| Path::new(&symbol.file).canonicalize().is_ok_and(|file| file == own))
    }
}
