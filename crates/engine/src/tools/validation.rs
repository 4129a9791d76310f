//! Refuses a call whose input breaks its tool's schema.

use std::rc::Rc;

use cellhost_catalog::InputCheck;
use cellhost_frames::{Answer, Report};

use crate::{cell, channel, world};

/// Why the call must not be sent, if it must not.
pub fn refusal(tool: usize, input: Option<&str>) -> Option<String> {
    cell::with(|cell| cell.checks_inputs).then_some(())?;
    Some(world::lookup(|| check(tool, input).unwrap_or_default())).filter(|refusal| !refusal.is_empty())
}

fn check(tool: usize, input: Option<&str>) -> Option<String> {
    let check = cell::with(|cell| cell.input_checks.get(&tool).cloned()).unwrap_or_else(|| {
        let check = compile(tool).map(Rc::new);
        cell::with(|cell| cell.input_checks.insert(tool, check.clone()));
        check
    });
    let problems = check?.problems(input)?;
    let name = cell::with(|cell| cell.tools.lines().nth(tool).map(str::to_owned))?;
    Some(format!("tools.{name} was not called: {problems}. describeTool(\"{name}\") shows its input."))
}

fn compile(tool: usize) -> Option<InputCheck> {
    let Answer::Defined { schemas, .. } = channel::ask(&Report::Define { tool }) else { return None };
    InputCheck::new(schemas?.checked_input()?)
}
