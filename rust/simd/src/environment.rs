//! The thread's floating-point modes, which a host may have changed, as `torch.set_flush_denormal` does.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

/// While it lives, this thread rounds to nearest and keeps subnormals, so results do not depend on who computes them.
pub struct DefaultModes {
    /// If they were otherwise.
    before: Option<u64>,
}

/// The bits of MXCSR or FPCR that choose rounding and flushing. By default all are 0.
const MODES: u64 = if cfg!(target_arch = "x86_64") { 0xe040 } else { 0x01c8_0000 };

fn read() -> u64 {
    #[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_mut))]
    let mut control = 0u64;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it writes four bytes of the variable.
    unsafe {
        asm!("stmxcsr [{}]", in(reg) &raw mut control, options(nostack, preserves_flags))
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it only reads a register.
    unsafe {
        asm!("mrs {}, fpcr", inout(reg) control, options(nostack, nomem, preserves_flags))
    };
    control
}

fn write(_control: u64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: these are the modes that Rust assumes, or those that the thread came with.
    unsafe {
        asm!("ldmxcsr [{}]", in(reg) &raw const _control, options(nostack))
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        asm!("msr fpcr, {}", in(reg) _control, options(nostack))
    };
}

impl DefaultModes {
    pub fn enter() -> Self {
        let before = Some(read()).filter(|control| control & MODES != 0);
        before.inspect(|control| write(control & !MODES));
        Self { before }
    }
}

impl Drop for DefaultModes {
    fn drop(&mut self) {
        self.before.into_iter().for_each(write);
    }
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn subnormals_are_kept_inside_and_flushed_again_after() {
        let (usual, flush) = (read(), if cfg!(target_arch = "x86_64") { 0x8000 } else { 0x0100_0000 });
        let halved = || black_box(black_box(f32::MIN_POSITIVE) * 0.5).to_bits();
        write(usual | flush);
        let modes = DefaultModes::enter();
        let inside = halved();
        drop(modes);
        let after = halved();
        write(usual);
        assert_eq!([inside, after], [0x0040_0000, 0]);
    }
}
