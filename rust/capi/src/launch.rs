//! Ascend calls that have been prepared, for a host that issues its launches from a queue of its own.

use mie_ascend::Prepared;

use crate::context::mie_launch;
use crate::sized::check_pointer;
use crate::status::{guard, mie_status};

pub(crate) fn defer(prepared: Prepared) -> *mut mie_launch {
    Box::into_raw(Box::new(prepared)).cast()
}

/// Queues a deferred call on its context's stream and frees it, even on failure. Any thread may, if it has the
/// stream's device current.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_launch_run(launch: *mut mie_launch) -> mie_status {
    guard("mie_launch_run", || {
        let prepared = launch.cast::<Prepared>();
        check_pointer("launch", prepared)?;
        // SAFETY: the crate's contract: it came from `defer`, and is given back once.
        unsafe { Box::from_raw(prepared) }.launch()
    })
}

/// Frees a deferred call without running it. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_launch_discard(launch: *mut mie_launch) {
    let prepared = launch.cast::<Prepared>();
    if check_pointer("launch", prepared).is_ok() {
        // SAFETY: as in `mie_launch_run`.
        drop(unsafe { Box::from_raw(prepared) });
    }
}
