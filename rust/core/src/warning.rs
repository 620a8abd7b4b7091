//! Input that is valid, but far more likely a mistake. Checks run on the calling thread, so that is where warnings gather.

use std::cell::RefCell;

thread_local! {
    /// Each with the name of its argument.
    static WARNINGS: RefCell<Vec<(&'static str, String)>> = const { RefCell::new(Vec::new()) };
}

/// Notes a message that names the argument, its value and the way out. Only the first about each argument is kept.
pub(crate) fn warn(argument: &'static str, message: impl FnOnce() -> String) {
    // A thread that is shutting down has no list.
    let _ = WARNINGS.try_with(|warnings| {
        if warnings.borrow().iter().all(|&(about, _)| about != argument) {
            warnings.borrow_mut().push((argument, message()));
        }
    });
}

/// Runs a call, and gives its warnings too. A lent pool may start another call on this thread meanwhile.
pub fn with_warnings<T>(call: impl FnOnce() -> T) -> (T, Vec<String>) {
    let swap = |list| WARNINGS.try_with(|warnings| warnings.replace(list)).unwrap_or_default();
    let outer = swap(Vec::new());
    let result = call();
    (result, swap(outer).into_iter().map(|(_, message)| message).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_hears_once_of_each_argument_and_nothing_of_a_call_inside_it() {
        let (inner, outer) = with_warnings(|| {
            warn("a", || "first".into());
            let ((), inner) = with_warnings(|| warn("a", || "inner".into()));
            warn("a", || "second".into());
            warn("b", || "other".into());
            inner
        });
        assert_eq!(inner, ["inner"]);
        assert_eq!(outer, ["first", "other"]);
    }
}
