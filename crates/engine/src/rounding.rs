//! Notices a whole number that loses digits when it is read: from JSON, from the source, or from a string.

use std::slice;

use crate::cell;

/// A longer run of digits is no id or amount, and nobody expects it to be exact.
const LONGEST_DIGITS: usize = 40;
/// Every whole number up to this one is exact.
const LARGEST_SAFE: u64 = 1 << 53;

unsafe extern "C" {
    fn JS_SetLongNumberHook(hook: unsafe extern "C" fn(*const u8, usize));
}

pub fn install() {
    unsafe extern "C" fn hook(text: *const u8, len: usize) {
        // SAFETY: the engine passes `len` bytes that last for the call.
        see_number(unsafe { slice::from_raw_parts(text, len) });
    }
    // SAFETY: it only stores the pointer, and this process has one thread.
    unsafe { JS_SetLongNumberHook(hook) }
}

/// `text` is a decimal number of any form.
fn see_number(text: &[u8]) {
    if cell::with(|cell| cell.loose_ends.rounded_number.is_none())
        && let Ok(text) = str::from_utf8(text)
        && let Some(number) = rounded(text)
    {
        cell::with(|cell| cell.loose_ends.rounded_number = Some((text.into(), number)));
    }
}

/// The Number for a whole number, if it would be printed with other digits.
fn rounded(text: &str) -> Option<f64> {
    let digits = text.trim_start_matches(['-', '0']);
    let is_whole = digits.len() <= LONGEST_DIGITS && digits.bytes().all(|byte| byte.is_ascii_digit());
    if !is_whole || digits.is_empty() || digits.parse().is_ok_and(|whole: u64| whole <= LARGEST_SAFE) {
        return None;
    }
    let number: f64 = text.parse().ok()?;
    (number.abs().to_string() != digits).then_some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_number_whose_digits_change_counts() {
        for lossy in ["9007199254740993", "-9007199254740993", "18446744073709551615", "123456789012345678901234"] {
            assert_eq!(rounded(lossy), lossy.parse().ok());
        }
        for kept in ["9007199254740992", "1700000000123000000", "0.12345678901234567", "1e100", "0000000000000000"] {
            assert_eq!(rounded(kept), None, "{kept}");
        }
    }
}
