//! How far the host believes what a process says about its own end.
//!
//! Callers act on a failure's kind: some kinds say that nothing ran, so a retry is safe. A process therefore only
//! describes its [`Fault`], and the host chooses the kind.

use cellhost_frames::Fault;

use crate::failure::{Failure, FailureKind};

#[derive(Default)]
pub struct Testimony {
    /// The script has done something that the host saw.
    has_acted: bool,
    /// The syntax error to report if the process dies while it repairs the source.
    if_lost: Option<String>,
}

impl Testimony {
    pub fn note_action(&mut self) {
        *self = Self { has_acted: true, if_lost: None };
    }

    pub fn note_if_lost(&mut self, syntax_error: Option<String>) {
        self.if_lost = syntax_error.filter(|_| !self.has_acted);
    }

    pub fn when_lost(self) -> Option<Failure> {
        self.if_lost.map(|message| Failure::new(FailureKind::Syntax, message))
    }

    pub fn judge(&self, fault: Fault, memory_limit: usize) -> Failure {
        match fault {
            Fault::Syntax(message) if !self.has_acted => Failure::new(FailureKind::Syntax, message),
            Fault::Syntax(message) | Fault::Exception(message) => Failure::new(FailureKind::Exception, message),
            // Any script can fill its heap, so a process gains nothing by saying this falsely.
            Fault::HeapFull => Failure::out_of_memory(memory_limit),
            Fault::Engine(cause) => Failure::new(FailureKind::Crashed, format!("the engine failed: {cause}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_that_has_acted_cannot_claim_that_nothing_ran() {
        let (mut testimony, claim) = (Testimony::default(), || Fault::Syntax("a claim".into()));
        assert_eq!(testimony.judge(claim(), 1).kind, FailureKind::Syntax);
        testimony.note_if_lost(Some("before".into()));
        testimony.note_action();
        testimony.note_if_lost(Some("after".into()));
        assert_eq!(testimony.judge(claim(), 1).kind, FailureKind::Exception);
        assert_eq!(testimony.when_lost(), None);
    }
}
