//! Tests that need a process to themselves.

use std::process::Command;

const MARKER: &str = "MIE_OPS_TEST_CHILD";

/// Starts the test binary again for the calling test alone, with more variables set, and runs `body` there.
pub fn in_own_process(variables: &[(&str, &str)], body: impl FnOnce()) {
    if std::env::var_os(MARKER).is_some() {
        return body();
    }
    let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
    let mut command = Command::new(std::env::current_exe().expect("the test binary has a path"));
    command.args([&test, "--exact", "--nocapture"]).env(MARKER, "1").envs(variables.iter().copied());
    let child = command.output().expect("the test binary starts");
    let (out, err) = (String::from_utf8_lossy(&child.stdout), String::from_utf8_lossy(&child.stderr));
    assert!(child.status.success() && out.contains(" 1 passed"), "{}\n{out}\n{err}", child.status);
}
