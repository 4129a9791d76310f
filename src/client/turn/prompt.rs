//! What a caller asks of an agent.

use std::{fmt, sync::Arc};

use serde_json::Value;

use crate::client::{Tool, pb, tool::Boxed};

pub(super) type ApprovalHandler = Arc<dyn Fn(Approval) -> Boxed<Consent> + Send + Sync>;

pub(super) fn approval_handler<F>(handler: impl Fn(Approval) -> F + Send + Sync + 'static) -> ApprovalHandler
where
    F: Future<Output: Into<Consent>> + Send + 'static,
{
    Arc::new(move |approval| {
        let answer = handler(approval);
        Box::pin(async { answer.await.into() })
    })
}

/// A request for one turn. A setting that is left alone keeps the conversation's value.
#[derive(Clone)]
#[must_use]
pub struct Prompt {
    pub(super) request: pb::RunTurnRequest,
    pub(super) tools: Vec<Tool>,
    pub(super) on_approval: Option<ApprovalHandler>,
}

/// An action that Codex or the server asks permission for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Approval {
    /// The command to run. It is `None` for a change of files and for a tool call.
    pub command: Option<String>,
    /// The model's reason, if it gave one.
    pub reason: String,
    /// Codex's whole request.
    pub json: String,
    /// The server's tool to call, as `SERVER/TOOL`. A turn asks about tools only if it began with
    /// [`Prompt::on_consent`].
    pub tool: Option<String>,
    /// Exactly the input that the tool would get.
    pub input_json: String,
    /// The places of the input's keys that the tool's schema lacks, and that the tool may therefore ignore.
    pub undeclared_keys: Vec<String>,
}

/// The answer to an [`Approval`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Consent {
    /// The action is not carried out, and the turn goes on.
    Decline,
    /// The action is carried out.
    Once,
    /// Nobody is asked again in this conversation about the same command, the same files or the same tool.
    RestOfConversation,
}

impl From<bool> for Consent {
    fn from(approves: bool) -> Self {
        if approves { Self::Once } else { Self::Decline }
    }
}

/// What an agent's commands and patches may touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sandbox {
    /// Nothing is written.
    ReadOnly,
    /// The working folder may be written.
    WorkspaceWrite,
    /// No sandbox.
    DangerFullAccess,
}

impl Prompt {
    /// A turn on a throw-away thread, with the safe defaults.
    pub fn new(text: impl Into<String>) -> Self {
        Self {
            request: pb::RunTurnRequest { prompt: text.into(), ..Default::default() },
            tools: Vec::new(),
            on_approval: None,
        }
    }

    /// Continues the conversation with this key of your own, or begins it.
    pub fn conversation(self, key: impl Into<String>) -> Self {
        self.with(|request| request.conversation = key.into())
    }

    /// Makes the request safe to repeat: a repeat joins the first turn or gets its result.
    pub fn request_id(self, id: impl Into<String>) -> Self {
        self.with(|request| request.request_id = id.into())
    }

    /// Adds an image, with a media type such as `image/png`.
    pub fn image(self, media_type: impl Into<String>, data: impl Into<Vec<u8>>) -> Self {
        self.with(|request| request.images.push(pb::InlineImage { media_type: media_type.into(), data: data.into() }))
    }

    /// Adds a tool. Each turn of a conversation gives the same ones, unless it asks to
    /// [update](Self::update_if_changed).
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Requires the final text to be JSON that matches this schema.
    pub fn output_schema(self, schema: &Value) -> Self {
        self.with(|request| request.output_schema_json = schema.to_string())
    }

    /// If the conversation is busy, joins the running turn instead of being refused.
    pub fn steer_if_busy(self) -> Self {
        self.with(|request| request.set_if_busy(pb::IfBusy::Steer))
    }

    /// If the conversation is busy, waits behind its running turn and those that are queued already.
    pub fn queue_if_busy(self) -> Self {
        self.with(|request| request.set_if_busy(pb::IfBusy::Queue))
    }

    /// If the tools or settings differ from the conversation's, it takes the new ones and keeps its history.
    pub fn update_if_changed(self) -> Self {
        self.with(|request| request.set_if_changed(pb::IfChanged::Update))
    }

    /// What this prompt leaves alone goes back to its default, except for the model and the effort.
    pub fn replace_all(self) -> Self {
        self.with(|request| request.replace_all = true)
    }

    /// Asks the model for summaries of its reasoning.
    pub fn reasoning_summaries(self) -> Self {
        self.with(|request| request.reasoning_summaries = true)
    }

    /// Brings one of your user's credentials, for the servers whose headers name it. Each turn brings it again.
    pub fn credential(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.with(|request| _ = request.credentials.insert(name.into(), value.into()))
    }

    /// Lets the model use one of the server's MCP servers or APIs, or `*` for all that this caller may use.
    pub fn mcp_server(self, name: impl Into<String>) -> Self {
        self.setting(|settings| settings.mcp_servers.push(name.into()))
    }

    /// Replaces Codex's own instructions, which describe a coding agent.
    pub fn base_instructions(self, text: impl Into<String>) -> Self {
        self.setting(|settings| settings.base_instructions = text.into())
    }

    /// Lets the turn go on when its [`Turn`](super::Turn) is dropped.
    pub fn detach(self) -> Self {
        self.with(|request| request.detach = true)
    }

    /// The model, for this turn and later ones.
    pub fn model(self, model: impl Into<String>) -> Self {
        self.setting(|settings| settings.model = model.into())
    }

    /// The reasoning effort, such as `low`, for this turn and later ones.
    pub fn effort(self, effort: impl Into<String>) -> Self {
        self.setting(|settings| settings.effort = effort.into())
    }

    /// The working folder on the server.
    pub fn cwd(self, folder: impl Into<String>) -> Self {
        self.setting(|settings| settings.cwd = folder.into())
    }

    /// Developer instructions.
    pub fn instructions(self, text: impl Into<String>) -> Self {
        self.setting(|settings| settings.instructions = text.into())
    }

    /// What commands and patches may touch.
    pub fn sandbox(self, sandbox: Sandbox) -> Self {
        self.setting(|settings| {
            settings.set_sandbox(match sandbox {
                Sandbox::ReadOnly => pb::SandboxMode::ReadOnly,
                Sandbox::WorkspaceWrite => pb::SandboxMode::WorkspaceWrite,
                Sandbox::DangerFullAccess => pb::SandboxMode::DangerFullAccess,
            });
        })
    }

    /// Whether the model may run commands.
    pub fn shell(self, on: bool) -> Self {
        self.setting(|settings| settings.shell = Some(on))
    }

    /// Whether the model may search the web.
    pub fn web_search(self, on: bool) -> Self {
        self.setting(|settings| settings.web_search = Some(on))
    }

    /// Whether the model may set goals.
    pub fn goals(self, on: bool) -> Self {
        self.setting(|settings| settings.goals = Some(on))
    }

    /// Has Codex ask before it goes beyond its sandbox. The handler returns whether it may.
    pub fn on_approval<F>(mut self, handler: impl Fn(Approval) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = bool> + Send + 'static,
    {
        self.on_approval = Some(approval_handler(handler));
        self.ask_beyond_sandbox()
    }

    /// Answers when the operator's rules ask before a tool call, and also when Codex asks. It replaces
    /// [`Self::on_approval`].
    pub fn on_consent<F>(mut self, handler: impl Fn(Approval) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Consent> + Send + 'static,
    {
        self.on_approval = Some(approval_handler(handler));
        self.with(|request| request.can_approve = true)
    }

    /// Has Codex ask [`Self::on_consent`] before it goes beyond its sandbox.
    pub fn ask_beyond_sandbox(self) -> Self {
        self.setting(|settings| settings.set_approvals(pb::ApprovalPolicy::OnRequest))
    }

    fn with(mut self, change: impl FnOnce(&mut pb::RunTurnRequest)) -> Self {
        change(&mut self.request);
        self
    }

    fn setting(self, change: impl FnOnce(&mut pb::TurnSettings)) -> Self {
        self.with(|request| change(request.settings.get_or_insert_default()))
    }
}

impl fmt::Debug for Prompt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prompt")
            .field("conversation", &self.request.conversation)
            .field("tools", &self.tools)
            .finish_non_exhaustive()
    }
}
