//! Names the shared library after its ABI version.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // `nodelete`: pool threads run the library's code for as long as the process lives.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmie_ops.so.1,-z,nodelete");
    }
}
