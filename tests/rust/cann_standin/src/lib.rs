//! A strict stand-in for CANN, for testing the Ascend backend without a device. See `README.md`.

mod bridge;
mod device;
mod installation;

use std::sync::{Mutex, MutexGuard, PoisonError};

use bridge::ffi;
pub use bridge::ffi::{Argument, Launch, Live};
pub use device::{Buffer, Graph, Stream};
pub use installation::{Installation, Package, Release};

/// What `aclrtGetSocName` says on each generation of chip.
pub mod chip {
    /// The first Ascend 910.
    pub const FIRST_910: &str = "Ascend910A";
    /// Atlas A2, the default.
    pub const A2: &str = "Ascend910B3";
    /// Atlas A3.
    pub const A3: &str = "Ascend910_9391";
    /// Ascend 950.
    pub const A5: &str = "Ascend950PR_9599";
}

/// The status that an injected failure returns.
pub const INJECTED_STATUS: i32 = 561_000;

/// Sole use of the stand-in, whose state is shared by the whole process.
pub struct Standin {
    before: Live,
    _turn: MutexGuard<'static, ()>,
}

impl Standin {
    /// Waits for other tests to finish, then starts afresh on device 0 of an A2, with ACL initialised.
    pub fn acquire() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        ffi::reset();
        let standin = Self { before: ffi::live(), _turn: turn };
        standin.set_chip(chip::A2);
        standin.set_device(0);
        standin.reset();
        standin
    }

    /// Forgets the calls, launches, violations and fills so far, cancels a planned failure and turns computing on.
    pub fn reset(&self) {
        ffi::reset();
    }

    /// Sets the chip's name, and with it the limits that apply.
    pub fn set_chip(&self, soc_name: &str) {
        ffi::set_chip(soc_name);
    }

    /// Makes device 0 or 1 current on this thread.
    pub fn set_device(&self, device: i32) {
        ffi::set_device(device).expect("the device exists");
    }

    /// With `false`, calls keep their protocol but decode, record and compute nothing, which leaves the caller's cost.
    pub fn set_computing(&self, computing: bool) {
        ffi::set_computing(computing);
    }

    /// Fails the next call of `function`, such as `aclnnCastGetWorkspaceSize`, with `status`.
    pub fn fail_function(&self, function: &str, status: i32) {
        ffi::fail(function, 0, status);
    }

    /// Lets `step` fallible calls pass, whichever they are, and fails the next with [`INJECTED_STATUS`].
    pub fn fail_step(&self, step: u64) {
        ffi::fail("", step, INJECTED_STATUS);
    }

    /// Whether the planned failure is still to come.
    pub fn failure_pending(&self) -> bool {
        ffi::failure_pending()
    }

    /// The operators launched since the last reset.
    pub fn launches(&self) -> Vec<Launch> {
        ffi::launches()
    }

    /// The name of every CANN function called since the last reset.
    pub fn calls(&self) -> Vec<String> {
        ffi::calls()
    }

    /// Misuse since the last reset that real CANN would not report, such as a descriptor destroyed twice.
    pub fn violations(&self) -> Vec<String> {
        ffi::violations()
    }

    /// What exists now and did not when the stand-in was acquired.
    pub fn live(&self) -> Live {
        let now = ffi::live();
        Live {
            descriptors: now.descriptors.saturating_sub(self.before.descriptors),
            executors: now.executors.saturating_sub(self.before.executors),
            allocations: now.allocations.saturating_sub(self.before.allocations),
            queued_tasks: now.queued_tasks.saturating_sub(self.before.queued_tasks),
        }
    }

    /// Panics on a violation, or on a leaked descriptor or executor.
    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.violations(), Vec::<String>::new());
        let live = self.live();
        assert_eq!((live.descriptors, live.executors), (0, 0), "leaked descriptors and executors");
    }
}

impl Launch {
    /// The argument called `name`. Panics if there is none.
    #[track_caller]
    pub fn argument(&self, name: &str) -> &Argument {
        let found = self.arguments.iter().find(|argument| argument.name == name);
        found.unwrap_or_else(|| panic!("{} has no argument {name}", self.name))
    }
}
