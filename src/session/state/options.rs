//! All that differs between sessions, and between the protocols that reach them.

use cellhost_frames::ScriptRules;

use crate::{admission::SessionLimits, session::output::Overflow};

#[derive(Clone, Copy, Debug)]
pub struct SessionOptions {
    pub limits: SessionLimits,
    pub rules: ScriptRules,
    pub overflow: Overflow,
    /// The session cuts each outcome to its budget, and keeps the whole text for `load`.
    pub keeps_cut_text: bool,
    /// Another script may follow in this very session, so the calls of one that fails are kept for reuse.
    pub keeps_finished_calls: bool,
    /// Fails a cell that nothing can wake, even before the session drains.
    pub fails_stalled: bool,
    pub reports_memory: bool,
    pub checks_inputs: bool,
    /// The caller can be asked to approve a call.
    pub can_approve: bool,
}

impl SessionOptions {
    pub fn new(limits: SessionLimits) -> Self {
        Self::under(ScriptRules::Own, limits)
    }

    pub fn under(rules: ScriptRules, limits: SessionLimits) -> Self {
        Self {
            limits: limits.with_defaults_of(rules),
            rules,
            overflow: Overflow::DropMiddle,
            keeps_cut_text: rules.are_own(),
            keeps_finished_calls: true,
            fails_stalled: rules.are_own(),
            reports_memory: true,
            checks_inputs: rules.check_inputs(),
            can_approve: false,
        }
    }
}
