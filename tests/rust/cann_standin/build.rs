//! Compiles the stand-in into a folder shaped like a CANN installation, and the bridge that inspects it.

mod manifest;

use std::path::{Path, PathBuf};
use std::{env, fs};

/// Each library in link order: its path, the prefix of its sources under `cpp/`, and the libraries it loads.
/// A vendor library loads `libopapi.so` as the real ones do, so `dlsym` on it also finds stock symbols.
const LIBRARIES: &[(&str, &str, &[&str])] = &[
    ("lib64/libascendcl.so", "runtime/", &[]),
    ("lib64/libnnopbase.so", "base/", &["ascendcl"]),
    ("lib64/libopapi.so", "stock/", &["nnopbase", "ascendcl"]),
    ("opp/vendors/custom_transformer/op_api/lib/libcust_opapi.so", "vendors/mindie.", VENDOR_NEEDS),
    ("opp/vendors/vllm_ascend/op_api/lib/libcust_opapi.so", "vendors/vllm_ascend.", VENDOR_NEEDS),
    ("opp/vendors/mindspeed/op_api/lib/libcust_opapi.so", "vendors/mindspeed.", VENDOR_NEEDS),
    ("opp/vendors/aie_ascendc/op_api/lib/libcust_opapi.so", "vendors/mindiesd_", VENDOR_NEEDS),
    ("opp/vendors/old_aie_ascendc/op_api/lib/libcust_opapi.so", "vendors/old_mindiesd.", VENDOR_NEEDS),
    ("opp/vendors/early_compressor/op_api/lib/libcust_opapi.so", "vendors/early_compressor.", VENDOR_NEEDS),
    ("opp/vendors/hstu_forward_v1/op_api/lib/libcust_opapi.so", "vendors/hstu_forward.", VENDOR_NEEDS),
    ("opp/vendors/hstu_backward_v1/op_api/lib/libcust_opapi.so", "vendors/hstu_backward.", VENDOR_NEEDS),
];
const VENDOR_NEEDS: &[&str] = &["opapi", "nnopbase", "ascendcl"];

/// torch_npu links these, and takes nothing from them that `libascendcl.so` does not have.
const EMPTY_LIBRARIES: &[&str] = &["hccl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph"];

fn main() {
    println!("cargo::rerun-if-changed=cpp");
    println!("cargo::rerun-if-changed=src/bridge.rs");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let home = out.join("cann");
    println!("cargo::rustc-env=STANDIN_HOME={}", home.display());
    // Clippy has a build folder of its own, and links nothing.
    if cfg!(clippy) {
        return;
    }
    if home.exists() {
        fs::remove_dir_all(&home).expect("OUT_DIR is writable");
    }
    for folder in ["runtime", "compiler"] {
        fs::create_dir_all(home.join(folder)).expect("OUT_DIR is writable");
    }

    for package in ["runtime", "ops_transformer"] {
        let folder = home.join("share/info").join(package);
        fs::create_dir_all(&folder).expect("OUT_DIR is writable");
        fs::write(folder.join("version.info"), "Version=0.0.standin\n").expect("OUT_DIR is writable");
    }

    let sources = sources();
    let mut build = cc::Build::new();
    // Designated initialisers leave the remaining members at their defaults on purpose.
    build.cpp(true).std("c++20").include("cpp").opt_level(1).debug(false).flag("-Wno-missing-field-initializers");
    precompile_standard_headers(&mut build, &out);
    let objects =
        build.clone().files(sources.iter().map(|source| Path::new("cpp").join(source))).compile_intermediates();
    for (path, prefix, needs) in LIBRARIES {
        let own = sources.iter().zip(&objects).filter(|(source, _)| source.starts_with(prefix));
        link(&build, &home, path, own.clone().map(|(_, object)| object), needs);
        manifest::write(&home.join(path), own.map(|(source, _)| Path::new("cpp").join(source)))
            .expect("OUT_DIR is writable");
    }
    for name in EMPTY_LIBRARIES {
        link(&build, &home, &format!("lib64/lib{name}.so"), [].iter(), &["ascendcl"]);
    }

    cxx_build::bridge("src/bridge.rs")
        .file("cpp/bridge.cpp")
        .include("cpp")
        .std("c++20")
        .opt_level(0)
        .debug(false)
        .define("STANDIN_HOME", format!("{:?}", home.display().to_string()).as_str())
        .compile("cann_standin_bridge");
}

fn sources() -> Vec<String> {
    let mut sources = Vec::new();
    for folder in ["runtime", "base", "stock", "vendors"] {
        for entry in fs::read_dir(Path::new("cpp").join(folder)).expect("the sources are readable") {
            let name = entry.expect("the sources are readable").file_name();
            sources.push(format!("{folder}/{}", name.display()));
        }
    }
    sources.retain(|source| source.ends_with(".cpp"));
    sources.sort();
    sources
}

fn precompile_standard_headers(build: &mut cc::Build, out: &Path) {
    let header = out.join("standard.h");
    fs::copy("cpp/standard.h", &header).expect("OUT_DIR is writable");
    let status = build.get_compiler().to_command().args(["-x", "c++-header"]).arg(&header).status();
    assert!(status.is_ok_and(|status| status.success()), "precompiling standard.h failed");
    build.flag("-include").flag(header);
}

fn link<'a>(build: &cc::Build, home: &Path, path: &str, objects: impl Iterator<Item = &'a PathBuf>, needs: &[&str]) {
    let output = home.join(path);
    fs::create_dir_all(output.parent().expect("a library lies in a folder")).expect("OUT_DIR is writable");
    let up_to_home = "../".repeat(path.matches('/').count());
    let status = build
        .get_compiler()
        .to_command()
        .args(["-shared", "-Wl,-Bsymbolic-functions,--no-as-needed,--no-undefined,-z,nodelete", "-o"])
        .arg(&output)
        .args(objects)
        .arg(format!("-Wl,-soname,{}", output.file_name().expect("a library has a name").display()))
        .arg(format!("-Wl,-rpath,$ORIGIN/{up_to_home}lib64"))
        .arg(format!("-L{}", home.join("lib64").display()))
        .args(needs.iter().map(|name| format!("-l{name}")))
        .status();
    assert!(status.is_ok_and(|status| status.success()), "linking {path} failed");
}
