//! The calls to tools that can be checked before the script runs.

use cellhost_catalog::PartialInput;

use super::{
    guards::{Site, Target},
    literal,
    missing_tools::ToolUses,
};

pub struct LiteralCall {
    pub tool: String,
    /// `None` for a call without an input.
    pub input: Option<PartialInput>,
}

/// Each call that nothing means to fail and whose input is in part literal, with its offset.
pub fn unguarded(sites: &[Site<'_>], uses: &ToolUses<'_>) -> impl Iterator<Item = (LiteralCall, usize)> {
    sites.iter().filter(|site| !site.is_guarded).filter_map(|site| {
        let Target::Tool { name, input } = site.target else { return None };
        if !uses.is_tool(name) || uses.is_tested_for(name) {
            return None;
        }
        let input = match input {
            Some(argument) => literal::read(argument.as_expression()?),
            None => None,
        };
        let is_unknown = input.as_ref().is_some_and(|input| input.computed.contains("") && input.texts.is_empty());
        (!is_unknown).then(|| (LiteralCall { tool: name.into(), input }, site.offset))
    })
}
