//! The answer to a call that needs an approval.

use super::pb;

/// What becomes of a call that the host makes only with an approval.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    /// The host makes this call, with exactly this input.
    Approve,
    /// It also makes the cell's later calls to the same tool.
    ApproveRestOfCell,
    /// The call rejects, and the script gets this reason.
    Decline(String),
}

impl Decision {
    pub(super) fn answer(self, invocation_id: String) -> pb::ToolResult {
        let rest_of_cell = match self {
            Self::Decline(reason) => {
                let result = Some(pb::tool_result::Result::Error(reason));
                return pb::ToolResult { invocation_id, result, ..Default::default() };
            }
            approval => approval == Self::ApproveRestOfCell,
        };
        pb::ToolResult {
            invocation_id,
            result: Some(pb::tool_result::Result::Approve(pb::Approve { rest_of_cell })),
            ..Default::default()
        }
    }
}
