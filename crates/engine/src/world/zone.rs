//! The cell's time zone.
//!
//! The C library cannot change its zone without opening a file, and a resumed run brings its own.

use std::cell::RefCell;

use jiff::{Timestamp, tz::TimeZone};

use crate::place;

thread_local! {
    static HOSTS: TimeZone = place::zone();
    static RUNS: RefCell<Option<TimeZone>> = const { RefCell::new(None) };
}

/// Reads the host's zone while this process may still open files.
pub fn load() {
    HOSTS.with(|_| ());
}

pub fn set(zone: Option<TimeZone>) {
    RUNS.set(zone);
}

pub fn current() -> TimeZone {
    RUNS.with_borrow(Clone::clone).unwrap_or_else(|| HOSTS.with(Clone::clone))
}

/// Takes the place of the C library's. QuickJS is its only caller, and reads only the offset.
///
/// # Safety
/// Both pointers are valid.
#[unsafe(no_mangle)]
unsafe extern "C" fn localtime_r(time: *const libc::time_t, fields: *mut libc::tm) -> *mut libc::tm {
    // SAFETY: as the caller promises, and zeroes are a valid `tm`.
    unsafe {
        let second = (*time).clamp(Timestamp::MIN.as_second(), Timestamp::MAX.as_second());
        let offset = current().to_offset(Timestamp::from_second(second).unwrap_or_default());
        fields.write(libc::tm { tm_gmtoff: offset.seconds().into(), ..std::mem::zeroed() });
    }
    fields
}
