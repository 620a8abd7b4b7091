//! Entry points that exist in several versions.

/// Builds whichever version of an entry point is named, from the variables that all versions share and its own fields.
macro_rules! versions {
    ($entry:expr, $shared:tt, $($version:ident $own:tt),+) => {
        match $entry {
            $($crate::entry::Entry::$version => versions!(@one $version $shared $own),)+
            other => unreachable!("{other:?} is not a version of this operator"),
        }
    };
    (@one $version:ident [$($shared:ident),+] { $($own:tt)* }) => {
        $crate::entry::Launch::$version { $($shared,)+ $($own)* }
    };
}

pub(super) use versions;
