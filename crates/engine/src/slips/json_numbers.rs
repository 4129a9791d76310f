//! Notices a number that JSON cannot hold exactly, at the moment when it is written.

use std::cell::Cell;

thread_local! {
    /// NaN, Infinity or an invalid Date has become `null`.
    static HAS_LOST: Cell<bool> = const { Cell::new(false) };
    /// A Number past `Number.MAX_SAFE_INTEGER` has been written.
    static HAS_LONG: Cell<bool> = const { Cell::new(false) };
}

pub extern "C" fn see_inexact_json(number: f64) {
    if number.is_finite() { HAS_LONG.set(true) } else { HAS_LOST.set(true) }
}

/// Also says whether `write` met such a number. The caller then deals with it, so it gets no note.
pub fn watch_json<T>(write: impl FnOnce() -> T) -> (T, bool) {
    let had_lost = HAS_LOST.replace(false);
    HAS_LONG.set(false);
    let written = write();
    (written, HAS_LOST.replace(had_lost) | HAS_LONG.get())
}

pub fn take_loss() -> bool {
    HAS_LOST.take()
}
