//! Checks requests and turns them into the agent's types.

use uuid::Uuid;

use crate::{
    agent::{Answer, Approvals, Feature, Input, OutputSchema, SandboxMode, ToolSpec, Tools, TurnRequest, Wishes},
    grpc::{cells, known, v1},
    limits::{Limit, MIB},
    refusal::{Refusal, check_optional_id},
    sandbox::frame::CallResult,
    telemetry::Parent,
};

/// They are stored in an attachment, which holds 64 KiB of JSON.
const INSTRUCTION_BYTES: usize = 32 << 10;
const PATH_BYTES: usize = 4096;
/// Codex echoes a result in an item, escaped once more, and that must fit one of its messages.
const RESULT_BYTES: usize = 16 * MIB;

fn at_most(field: &str, text: &str, name: &'static str, bytes: usize) -> Result<(), Refusal> {
    if text.len() > bytes {
        Err(Refusal::TooLarge { field: field.into(), limit: Limit::Bytes(name, bytes) })
    } else {
        Ok(())
    }
}

pub fn input(prompt: String, images: Vec<v1::InlineImage>) -> Result<Input, Refusal> {
    Input::new(prompt, images.into_iter().map(|image| (image.media_type, image.data)).collect())
}

pub fn turn(request: v1::RunTurnRequest, parent: Parent) -> Result<TurnRequest, Refusal> {
    check_optional_id("request_id", &request.request_id)?;
    if let Some(index) = request.tools.iter().position(|tool| tool.kind() == v1::ToolKind::Freeform) {
        return Err(Refusal::invalid(format!("tools[{index}].kind"), "cannot be FREEFORM in a turn"));
    }
    let spec = |v1::Tool { name, namespace, description, input_schema_json, .. }| ToolSpec {
        name,
        namespace,
        description,
        input_schema_json,
    };
    Ok(TurnRequest {
        request_id: request.request_id,
        input: input(request.prompt, request.images)?,
        wishes: wishes(request.settings.unwrap_or_default()).map_err(|refusal| refusal.within("settings"))?,
        tools: Tools::new(request.tools.into_iter().map(spec).collect())?,
        output_schema: (!request.output_schema_json.is_empty())
            .then(|| OutputSchema::new(&request.output_schema_json))
            .transpose()?,
        steers: known::<v1::IfBusy>("if_busy", request.if_busy)? == v1::IfBusy::Steer,
        detach: request.detach,
        parent,
    })
}

fn wishes(settings: v1::TurnSettings) -> Result<Wishes, Refusal> {
    check_optional_id("model", &settings.model)?;
    check_optional_id("effort", &settings.effort)?;
    at_most("cwd", &settings.cwd, "path", PATH_BYTES)?;
    at_most("instructions", &settings.instructions, "instruction", INSTRUCTION_BYTES)?;
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    let features = [
        (Feature::Shell, settings.shell),
        (Feature::ViewImage, settings.view_image),
        (Feature::WebSearch, settings.web_search),
        (Feature::Goals, settings.goals),
    ];
    Ok(Wishes {
        sandbox: match known("sandbox", settings.sandbox)? {
            v1::SandboxMode::Unspecified => None,
            v1::SandboxMode::ReadOnly => Some(SandboxMode::ReadOnly),
            v1::SandboxMode::WorkspaceWrite => Some(SandboxMode::WorkspaceWrite),
            v1::SandboxMode::DangerFullAccess => Some(SandboxMode::DangerFullAccess),
        },
        approvals: match known("approvals", settings.approvals)? {
            v1::ApprovalPolicy::Unspecified => None,
            v1::ApprovalPolicy::Never => Some(Approvals::Never),
            v1::ApprovalPolicy::OnRequest => Some(Approvals::OnRequest),
            v1::ApprovalPolicy::Untrusted => Some(Approvals::Untrusted),
        },
        features: features.into_iter().filter_map(|(feature, wanted)| Some((feature, wanted?))).collect(),
        model: given(settings.model),
        effort: given(settings.effort),
        cwd: given(settings.cwd).map(Into::into),
        instructions: given(settings.instructions),
    })
}

pub fn tool_answer(result: Option<v1::ToolResult>) -> Result<(Uuid, Answer), Refusal> {
    let result = result.ok_or_else(|| Refusal::invalid("result", "is required"))?;
    let (call, result) = cells::tool_result(result).map_err(|refusal| refusal.within("result"))?;
    let answer = match result {
        CallResult::Json(json) => Ok(json),
        // Codex makes an MCP result of its own, so this one's failure must not be wrapped as a success.
        CallResult::McpJson(json) if is_mcp_failure(&json) => Err(json),
        CallResult::McpJson(json) => Ok(json),
        CallResult::Error(message) => Err(message),
        CallResult::TooManyPending => Err(String::new()),
    };
    let (Ok(text) | Err(text)) = &answer;
    at_most("result", text, "tool result", RESULT_BYTES)?;
    Ok((call, Answer::Tool(answer)))
}

fn is_mcp_failure(json: &str) -> bool {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Flagged {
        is_error: bool,
    }
    serde_json::from_str(json).is_ok_and(|Flagged { is_error }| is_error)
}
