//! Names the seed of a call that crashes or hangs, before the process ends.

use std::io::Write as _;
use std::sync::atomic::{AtomicU64, Ordering};

const PATIENCE_SECONDS: u32 = 60;

static SEED: AtomicU64 = AtomicU64::new(0);

extern "C" fn report(signal: libc::c_int) {
    let (mut line, what) = ([0; 128], if signal == libc::SIGALRM { "hung" } else { "crashed" });
    let mut cursor = std::io::Cursor::new(&mut line[..]);
    let _ = writeln!(
        cursor,
        "a call {what}; to repeat it: MIE_OPS_TEST_SHOW=1 tests/fuzz.sh 1 {}",
        SEED.load(Ordering::Relaxed)
    );
    let len = cursor.position() as usize;
    // SAFETY: all three may be called in a signal handler, and the line has that length.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), len);
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

pub struct Watchdog(());

impl Watchdog {
    pub fn start() -> Self {
        for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGALRM] {
            // SAFETY: the handler takes no lock and allocates nothing.
            unsafe { libc::signal(signal, report as *const () as libc::sighandler_t) };
        }
        Self(())
    }

    pub fn begin(&self, seed: u64) {
        SEED.store(seed, Ordering::Relaxed);
        // SAFETY: only restarts a timer.
        unsafe { libc::alarm(PATIENCE_SECONDS) };
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // SAFETY: only stops a timer.
        unsafe { libc::alarm(0) };
    }
}
