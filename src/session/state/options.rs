//! All that differs between sessions, and between the protocols that reach them.

use cellhost_frames::{Edition, HostErrors};

use crate::{admission::SessionLimits, session::output::Overflow};

#[derive(Clone, Copy, Debug)]
pub struct SessionOptions {
    pub limits: SessionLimits,
    pub edition: Edition,
    pub host_errors: HostErrors,
    pub overflow: Overflow,
    /// The session cuts each outcome to its budget, and keeps the whole text for `load`.
    pub keeps_cut_text: bool,
    /// Fails a cell that nothing can wake, even before the session drains.
    pub fails_stalled: bool,
    pub reports_memory: bool,
    /// Scripts have `searchTools` and `describeTool`.
    pub finds_tools: bool,
    pub checks_inputs: bool,
    /// The caller can be asked to approve a call.
    pub can_approve: bool,
}

impl SessionOptions {
    /// The options of a `cellhost.v1` session in edition 1.
    pub fn new(limits: SessionLimits) -> Self {
        Self::in_edition(Edition::One, limits)
    }

    pub fn in_edition(edition: Edition, limits: SessionLimits) -> Self {
        Self {
            limits: limits.with_defaults_of(edition),
            edition,
            host_errors: HostErrors::Errors,
            overflow: Overflow::DropMiddle,
            keeps_cut_text: edition == Edition::Two,
            fails_stalled: edition == Edition::Two,
            reports_memory: true,
            finds_tools: true,
            checks_inputs: true,
            can_approve: false,
        }
    }
}
