//! Memory that counts against a caller for as long as the host holds it.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use cellhost_frames::Limit;

/// A running total of charges. The default allowance counts nothing and is never exhausted.
#[derive(Clone, Debug, Default)]
pub struct Allowance(Option<Arc<Total>>);

#[derive(Debug)]
struct Total {
    used: AtomicUsize,
    limit: usize,
    /// The parent allowance. Every charge to this allowance also counts towards the parent.
    whole: Allowance,
}

impl Allowance {
    pub fn new(limit: usize) -> Self {
        Self(Some(Arc::new(Total { used: 0.into(), limit, whole: Self::default() })))
    }

    /// Creates a child allowance with its own total, for example for what one of a caller's cells holds.
    pub fn part(&self) -> Self {
        Self(Some(Arc::new(Total { used: 0.into(), limit: usize::MAX, whole: self.clone() })))
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        let charge = Charge { bytes: 0.into(), allowance: self.clone() };
        charge.set(bytes);
        charge
    }

    /// Charges `bytes` until `value` is dropped.
    pub fn hold<T>(&self, value: T, bytes: usize) -> Held<T> {
        Held { value, charge: self.charge(bytes) }
    }

    pub fn used(&self) -> usize {
        self.0.as_ref().map_or(0, |total| total.used.load(Relaxed))
    }

    /// The limit, if it has been exceeded.
    pub fn exhausted(&self) -> Option<Limit> {
        self.overdrawn_by(0)
    }

    /// The limit, if it has been exceeded by more than `margin`.
    pub fn overdrawn_by(&self, margin: usize) -> Option<Limit> {
        let limit = self.limit()?;
        (self.used() > limit.saturating_add(margin)).then_some(Limit::CallerMemory(limit))
    }

    pub fn limit(&self) -> Option<usize> {
        Some(self.0.as_ref()?.limit)
    }

    /// The same number for all clones of an allowance. `None` for the default.
    pub fn id(&self) -> Option<usize> {
        Some(Arc::as_ptr(self.0.as_ref()?).addr())
    }

    /// A decrease is passed as its two's complement, so that adding it subtracts.
    fn change(&self, difference: usize) {
        if let Some(total) = &self.0 {
            total.used.fetch_add(difference, Relaxed);
            total.whole.change(difference);
        }
    }
}

/// An amount of memory that counts towards an allowance until it is dropped.
#[derive(Debug, Default)]
pub struct Charge {
    bytes: AtomicUsize,
    allowance: Allowance,
}

impl Charge {
    pub fn set(&self, bytes: usize) {
        self.allowance.change(bytes.wrapping_sub(self.bytes.swap(bytes, Relaxed)));
    }

    /// As [`Self::set`], but it refuses an increase that the allowance has no room for. An overdraft would end a cell.
    pub fn try_set(&self, bytes: usize) -> Result<(), Limit> {
        let increase = bytes.saturating_sub(self.get());
        match self.allowance.limit() {
            Some(limit) if increase > 0 && self.allowance.used().saturating_add(increase) > limit => {
                Err(Limit::CallerMemory(limit))
            }
            _ => {
                self.set(bytes);
                Ok(())
            }
        }
    }

    pub fn get(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// A value and the charge for it, which are dropped together.
#[derive(Debug, Default)]
pub struct Held<T> {
    value: T,
    charge: Charge,
}

impl<T> Held<T> {
    /// Converts the value and keeps its charge, for a value that changes form but stays in memory.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Held<U> {
        Held { value: convert(self.value), charge: self.charge }
    }

    /// Drops the charge and returns the value, for a value that is leaving the host or is about to be charged in
    /// another form.
    pub fn release(self) -> T {
        self.value
    }

    pub fn into_parts(self) -> (T, Charge) {
        (self.value, self.charge)
    }

    pub fn bytes(&self) -> usize {
        self.charge.get()
    }
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Held<T> {
    fn as_ref(&self) -> &[u8] {
        self.value.as_ref()
    }
}
