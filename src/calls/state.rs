//! Where a call stands until it ends.

/// A call begins as `Deferred`, and each ruling moves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallState {
    /// It waits to be judged: it is new, its cell was being suspended, or a credential was missing.
    Deferred,
    /// It may go, and waits until its session has room for another open call.
    Queued,
    /// It waits for an approval.
    Asking,
    /// It is with its tool, or about to be.
    Sent,
    /// A limit or a rule refused it.
    Refused,
}
