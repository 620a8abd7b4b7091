//! A process with an environment of its own, and a stream in it.

use std::ffi::{CStr, CString, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, ptr, thread};

use ascend_launch::{Case, Failure, Place, Workspace, last_error};
use cann_standin::{Installation, Launch, Package, Release, Standin, Stream};
use mie_ops::*;

pub type Variables = Vec<(&'static str, OsString)>;

fn test_name() -> String {
    thread::current().name().expect("a test's thread has its name").into()
}

/// The library reads its environment once, so each test runs `body` in a new process that has only these variables.
pub fn in_environment(variables: impl FnOnce() -> Variables, body: impl FnOnce()) {
    const MARKER: &str = "ASCEND_LAUNCH_CHILD";
    if env::var_os(MARKER).is_some() {
        return body();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args([&test_name(), "--exact", "--nocapture", "--include-ignored"])
        .env_clear()
        .env(MARKER, "1")
        .envs(variables());
    let child = command.output().unwrap();
    let (out, err) = (String::from_utf8_lossy(&child.stdout), String::from_utf8_lossy(&child.stderr));
    assert!(child.status.success() && out.contains(" 1 passed"), "{}\n{out}\n{err}", child.status);
    out.lines().filter(|line| line.starts_with("aclnn")).for_each(|figures| println!("{figures}"));
}

pub fn usual() -> Variables {
    let mut variables = Variables::from(Installation::complete().environment(&Package::USUAL));
    variables.push(("MIE_OPS_ASCEND_KL_LOSS", "vendor".into()));
    variables
}

pub fn with_indexer(choice: &str, packages: &[Package]) -> Variables {
    let mut variables = Variables::from(Installation::complete().environment(packages));
    variables.push(("MIE_OPS_ASCEND_INDEXER", choice.into()));
    variables
}

/// An installation of the calling test's own, which lacks these operators.
pub fn without(operators: &[&str]) -> Installation {
    Installation::without(&emptied_folder(), operators).unwrap()
}

pub fn of_release(release: Release) -> Variables {
    Installation::of_release(&emptied_folder(), release).unwrap().environment(&Package::USUAL).into()
}

fn emptied_folder() -> PathBuf {
    let folder = own_folder();
    if folder.exists() {
        fs::remove_dir_all(&folder).unwrap();
    }
    folder
}

pub fn own_folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(test_name().replace("::", "-"))
}

/// `mie_operator_support`, or without a name `mie_backend_support`.
pub fn support(operator: Option<&str>) -> Result<String, Failure> {
    let mut detail = ptr::null();
    // SAFETY: a string and a place for one, which is copied before the next query.
    unsafe {
        let status = match operator.map(|name| CString::new(name).unwrap()) {
            Some(name) => mie_operator_support(name.as_ptr(), MIE_DEVICE_ASCEND, &mut detail),
            None => mie_backend_support(MIE_DEVICE_ASCEND, &mut detail),
        };
        if status == MIE_OK { Ok(CStr::from_ptr(detail).to_string_lossy().into()) } else { Err((status, last_error())) }
    }
}

/// Those that run on Ascend.
pub fn operators() -> impl Iterator<Item = &'static str> {
    let names = (0..).map(|index| mie_operator_name(index)).take_while(|name| !name.is_null());
    // SAFETY: the names are static.
    names
        .map(|name| unsafe { CStr::from_ptr(name) }.to_str().unwrap())
        .filter(|&name| name != "hyper_connection")
        .filter(|name| !["attention", "attention_backward", "sparse_flash_mla_grad", "experts_backward"].contains(name))
}

pub struct Device {
    pub stream: Stream,
    pub workspace: Workspace,
    pub standin: Standin,
}

impl Device {
    pub fn new(chip: &str) -> Self {
        let standin = Standin::acquire();
        standin.set_chip(chip);
        Self { stream: Stream::create(), workspace: Workspace::default(), standin }
    }

    /// Checks that a case gives the CPU's result from the expected kernel, on the caller's stream, without waiting,
    /// copying, allocating or leaking. Gives the kernel's launch.
    pub fn check(&self, case: &Case, place: Place) -> Option<Launch> {
        eprintln!("{} through {:?}, {place:?}", case.operator, case.expected);
        let call = case.at(place);
        self.standin.reset();
        call.launch(&self.stream, Some(&self.workspace)).unwrap();
        for function in self.standin.calls() {
            let is_allowed = ["aclnn", "aclCreate", "aclDestroy", "aclSetAclOpExecutor", "aclrtGet"]
                .iter()
                .any(|start| function.starts_with(start));
            assert!(is_allowed, "a launch called {function}");
        }
        assert!(call.outputs_are_untouched(), "the stream ran before anyone waited for it");
        self.stream.synchronize().unwrap();
        self.standin.assert_clean();
        case.assert_equals_cpu(&call);

        let launches = self.standin.launches();
        assert!(launches.iter().all(|launch| launch.stream == self.stream.as_ptr().addr()));
        // Only the small operators ask for no workspace.
        let kernel = launches.into_iter().rfind(|launch| launch.workspace_size > 0);
        assert_eq!(kernel.as_ref().map_or("", |launch| &launch.name["aclnn".len()..]), case.expected);
        kernel
    }

    pub fn check_all(&self, cases: Vec<Case>) -> Vec<Launch> {
        let places = [Place::Device, Place::DeviceUntidy];
        cases.iter().flat_map(|case| places.map(|place| self.check(case, place))).flatten().collect()
    }

    /// Checks that a case fails with `status` and its expected words, before the vendor hears of it, while the CPU
    /// takes it. Gives the message.
    pub fn check_refused(&self, case: &Case, status: mie_status) -> String {
        let call = case.at(Place::Device);
        self.standin.reset();
        let (actual, message) = call.launch(&self.stream, Some(&self.workspace)).expect_err(case.expected);
        assert!(
            message.starts_with(case.operator) && message.contains(case.expected),
            "{message}\nlacks: {}",
            case.expected
        );
        assert_eq!(actual, status, "{message}");
        assert!(self.standin.calls().iter().all(|function| function.starts_with("aclrtGet")), "{message}");
        self.stream.synchronize().unwrap();
        assert!(call.outputs_are_untouched() && self.workspace.requests.get() == 0, "{message}");
        case.at(Place::Cpu).run_on_cpu().unwrap();
        message
    }
}
