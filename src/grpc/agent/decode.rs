//! Checks requests and turns them into the agent's types.

use cellhost_frames::{Limit, LimitOf};
use cellhost_sandbox::Charge;
use uuid::Uuid;

use crate::{
    admission::{Acceptance, Refusal, Validity, check_optional_id},
    agent::{
        Answer, Approvals, Decision, Feature, IfBusy, Input, OutputSchema, RequestedSettings, SandboxMode, ToolSpec,
        Tools, TurnRequest, tool_results::RESULT_BYTES,
    },
    calls,
    grpc::{cells, known, v1},
    telemetry::Parent,
    upstreams::Credentials,
};

/// Settings are part of a conversation's record, which each turn reads.
const INSTRUCTION_BYTES: usize = 32 << 10;
const PATH_BYTES: usize = 4096;
const SERVER_NAME_BYTES: usize = 8 << 10;

fn at_most(field: &str, text: &str, limit: LimitOf, bytes: usize) -> Result<(), Refusal> {
    if text.len() > bytes { Err(Refusal::TooLarge { field: field.into(), limit: limit(bytes) }) } else { Ok(()) }
}

pub fn input(prompt: String, images: Vec<v1::InlineImage>) -> Result<Input, Refusal> {
    Input::new(prompt, images.into_iter().map(|image| (image.media_type, image.data)).collect())
}

pub fn turn(
    request: v1::RunTurnRequest,
    parent: Parent,
    charge: Charge,
    acceptance: Acceptance,
    validity: Validity,
) -> Result<TurnRequest, Refusal> {
    check_optional_id("request_id", &request.request_id)?;
    if let Some(index) = request.tools.iter().position(|tool| tool.kind() == v1::ToolKind::Freeform) {
        return Err(Refusal::invalid(format!("tools[{index}].kind"), "cannot be FREEFORM in a turn"));
    }
    if let Some(index) = request.tools.iter().position(|tool| tool.ask) {
        return Err(Refusal::invalid(format!("tools[{index}].ask"), "cannot be used in a turn; ask before you answer"));
    }
    let spec = |v1::Tool { name, namespace, description, input_schema_json, read_only, .. }| ToolSpec {
        name,
        namespace,
        description,
        input_schema_json,
        read_only,
    };
    let settings = settings(request.settings.unwrap_or_default()).map_err(|refusal| refusal.within("settings"))?;
    let states_tools = request.replace_all || !request.tools.is_empty();
    Ok(TurnRequest {
        conversation: request.conversation,
        request_id: request.request_id,
        input: input(request.prompt, request.images)?,
        settings: RequestedSettings { replaces_all: request.replace_all, ..settings },
        tools: states_tools.then(|| Tools::new(request.tools.into_iter().map(spec).collect())).transpose()?,
        output_schema: (!request.output_schema_json.is_empty())
            .then(|| OutputSchema::new(&request.output_schema_json))
            .transpose()?,
        if_busy: match known("if_busy", request.if_busy)? {
            v1::IfBusy::Unspecified | v1::IfBusy::Reject => IfBusy::Reject,
            v1::IfBusy::Steer => IfBusy::Steer,
            v1::IfBusy::Queue => IfBusy::Queue,
        },
        updates: known::<v1::IfChanged>("if_changed", request.if_changed)? == v1::IfChanged::Update,
        credentials: Credentials::new(request.credentials)?,
        can_approve: request.can_approve,
        wants_summaries: request.reasoning_summaries,
        detach: request.detach,
        parent,
        charge,
        acceptance,
        validity,
    })
}

fn settings(settings: v1::TurnSettings) -> Result<RequestedSettings, Refusal> {
    check_optional_id("model", &settings.model)?;
    check_optional_id("effort", &settings.effort)?;
    at_most("cwd", &settings.cwd, Limit::Path, PATH_BYTES)?;
    at_most("instructions", &settings.instructions, Limit::Instructions, INSTRUCTION_BYTES)?;
    at_most("base_instructions", &settings.base_instructions, Limit::Instructions, INSTRUCTION_BYTES)?;
    at_most("mcp_servers", &settings.mcp_servers.join("   "), Limit::Id, SERVER_NAME_BYTES)?;
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    let features = [
        (Feature::Shell, settings.shell),
        (Feature::ViewImage, settings.view_image),
        (Feature::WebSearch, settings.web_search),
        (Feature::Goals, settings.goals),
    ];
    Ok(RequestedSettings {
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
        base_instructions: given(settings.base_instructions),
        mcp_servers: (!settings.mcp_servers.is_empty()).then(|| settings.mcp_servers.into_iter().collect()),
        replaces_all: false,
    })
}

pub fn decision(request: &v1::ResolveApprovalRequest) -> Answer {
    Answer::Approval(match (request.approve, request.rest_of_conversation) {
        (false, _) => Decision::Decline,
        (true, false) => Decision::Once,
        (true, true) => Decision::RestOfConversation,
    })
}

pub fn tool_answer(result: Option<v1::ToolResult>) -> Result<(Uuid, Answer), Refusal> {
    let result = result.ok_or_else(|| Refusal::invalid("result", "is required"))?;
    let (call, result) = cells::tool_result(result).map_err(|refusal| refusal.within("result"))?;
    let result = match result {
        calls::Answer::Result(result) => result,
        calls::Answer::Rejection(error) | calls::Answer::DeclineRest(error) => error.into(),
        calls::Answer::Approve { .. } | calls::Answer::Ask => {
            return Err(Refusal::invalid("result", "cannot have approve or ask in a turn; call ResolveApproval"));
        }
    };
    if result.bytes() > RESULT_BYTES {
        return Err(Refusal::TooLarge { field: "result".into(), limit: Limit::ToolResult(RESULT_BYTES) });
    }
    Ok((call, Answer::Tool(result)))
}
