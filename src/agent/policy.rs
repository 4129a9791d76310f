//! What a caller may ask of the agent, and what the operator allows.

use std::{
    collections::{BTreeSet, HashMap},
    path::{Component, Path, PathBuf},
    time::Duration,
};

use cellhost_frames::Limit;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{budget::Budget, error::AgentError};
use crate::admission::{Caller, Refusal};

const DEEPEST_FOLDER: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Times {
    /// How long Codex may be silent while it is not waiting for the caller.
    pub stall: Duration,
    pub interrupt_grace: Duration,
    pub approval: Duration,
    pub tool_call: Duration,
    /// How long a turn waits for an attached app-server to come back.
    pub rejoin: Duration,
    pub idle: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum SandboxMode {
    #[default]
    ReadOnly,
    WorkspaceWrite,
    DangerFullAccess,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Approvals {
    #[default]
    Never,
    OnRequest,
    Untrusted,
}

/// A tool of Codex's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Feature {
    Shell,
    ViewImage,
    WebSearch,
    Goals,
}

/// A conversation's settings. They are stored in its record, so their JSON form must stay compatible.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConversationSettings {
    pub model: Option<String>,
    pub effort: Option<String>,
    pub cwd: Option<PathBuf>,
    pub instructions: Option<String>,
    pub sandbox: SandboxMode,
    pub approvals: Approvals,
    pub features: BTreeSet<Feature>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub mcp_servers: BTreeSet<String>,
    pub base_instructions: Option<String>,
}

/// The settings that one request asks for.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RequestedSettings {
    pub model: Option<String>,
    pub effort: Option<String>,
    pub cwd: Option<PathBuf>,
    pub instructions: Option<String>,
    pub sandbox: Option<SandboxMode>,
    pub approvals: Option<Approvals>,
    pub features: Vec<(Feature, bool)>,
    pub mcp_servers: Option<BTreeSet<String>>,
    pub base_instructions: Option<String>,
    /// What is not asked for goes back to its default, except for the model and the effort.
    pub replaces_all: bool,
}

#[derive(Clone, Debug)]
pub struct AgentConfig {
    pub policies: Policies,
    /// How long a conversation is kept after its history last changed. `None` is for ever.
    pub retention: Option<Duration>,
    pub times: Times,
    pub conversations: usize,
    pub shows_upstream_text: bool,
    /// Turns get the `AGENTS.md` and the skills in Codex's home.
    pub shares_instructions: bool,
    /// The host's own files, which no turn may read. The last part of a path may be a glob.
    pub private_paths: Vec<PathBuf>,
    /// Codex's executable, if this host starts it.
    pub program: Option<PathBuf>,
}

/// The policy of each caller.
#[derive(Clone, Debug)]
pub struct Policies {
    pub everyones: Policy,
    pub by_caller: HashMap<String, Policy>,
}

impl Policies {
    pub fn of(&self, caller: &Caller) -> &Policy {
        self.by_caller.get(caller.name()).unwrap_or(&self.everyones)
    }

    pub fn all(&self) -> impl Iterator<Item = &Policy> {
        self.by_caller.values().chain([&self.everyones])
    }
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// With symbolic links resolved.
    pub folders: Vec<PathBuf>,
    pub sandboxes: Vec<SandboxMode>,
    pub features: Vec<Feature>,
    /// An approval lets a command write anywhere and reach the network, so giving them is a privilege too.
    pub approvals: bool,
    /// If there are none, every model is allowed. Otherwise the first is the default.
    pub models: Vec<String>,
    /// Turns get the MCP servers, apps and plugins that Codex's own config names.
    pub codex_mcp: bool,
    pub budget: Option<Budget>,
}

impl Policy {
    /// Works out a turn's settings. `stored` is the conversation's settings, or `None` for a new conversation.
    pub(super) fn settle(
        &self,
        stored: Option<&ConversationSettings>,
        wanted: &RequestedSettings,
    ) -> Result<ConversationSettings, AgentError> {
        let mut settings = stored.cloned().unwrap_or_default();
        if wanted.replaces_all {
            let model = settings.model.filter(|model| self.models.is_empty() || self.models.contains(model));
            settings = ConversationSettings { model, effort: settings.effort, ..Default::default() };
        }
        settings.model = wanted.model.clone().or(settings.model).or(self.models.first().cloned());
        settings.mcp_servers = wanted.mcp_servers.clone().unwrap_or(settings.mcp_servers);
        settings.base_instructions = wanted.base_instructions.clone().or(settings.base_instructions);
        settings.effort = wanted.effort.clone().or(settings.effort);
        settings.cwd = wanted.cwd.as_deref().map(resolve).transpose()?.or(settings.cwd);
        settings.instructions = wanted.instructions.clone().or(settings.instructions);
        settings.sandbox = wanted.sandbox.unwrap_or(settings.sandbox);
        settings.approvals = wanted.approvals.unwrap_or(settings.approvals);
        for &(feature, is_on) in &wanted.features {
            _ = if is_on { settings.features.insert(feature) } else { settings.features.remove(&feature) };
        }
        // Stored settings are checked too, since the operator may allow less than before.
        self.check(&settings).map(|()| settings)
    }

    /// Whether a turn can leave files behind without being trusted with the whole machine.
    pub fn lets_turns_write(&self) -> bool {
        self.sandboxes.contains(&SandboxMode::WorkspaceWrite)
    }

    fn check(&self, settings: &ConversationSettings) -> Result<(), AgentError> {
        let denied = |what: String| Err(AgentError::Denied(what));
        if let Some(cwd) = &settings.cwd
            && !resolve(cwd).is_ok_and(|cwd| self.folders.iter().any(|folder| cwd.starts_with(folder)))
        {
            return denied("this cwd (--allow-folder)".into());
        }
        if settings.sandbox != SandboxMode::ReadOnly && !self.sandboxes.contains(&settings.sandbox) {
            return denied(format!("the sandbox {} (--allow-sandbox)", json!(settings.sandbox)));
        }
        if settings.sandbox == SandboxMode::WorkspaceWrite && settings.cwd.is_none() {
            return Err(Refusal::invalid("settings.cwd", "is required for a writable workspace").into());
        }
        if let Some(feature) = settings.features.iter().find(|feature| !self.features.contains(feature)) {
            return denied(format!("the tool {} (--allow-tool)", json!(feature)));
        }
        if settings.approvals != Approvals::Never && !self.approvals {
            return denied("approvals (--allow-approvals)".into());
        }
        if !self.models.is_empty() && settings.model.as_ref().is_none_or(|model| !self.models.contains(model)) {
            return denied(format!(
                "this model, only {} (--allow-model); a conversation that began on another needs settings.model and \
                 IF_CHANGED_UPDATE",
                self.models.join(", ")
            ));
        }
        Ok(())
    }
}

/// Follows symbolic links as far as the path exists. The folders of an attached app-server may not exist on this
/// machine.
pub fn resolve(path: &Path) -> Result<PathBuf, Refusal> {
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err(Refusal::invalid("settings.cwd", "must be an absolute path without \"..\""));
    }
    // The work for a folder grows with the square of its depth.
    if path.components().count() > DEEPEST_FOLDER {
        return Err(Refusal::TooLarge { field: "settings.cwd".into(), limit: Limit::FolderDepth(DEEPEST_FOLDER) });
    }
    let resolved =
        path.ancestors().find_map(|known| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?)));
    Ok(resolved.unwrap_or_else(|| path.into()).components().collect())
}

impl ConversationSettings {
    /// The first setting that differs and that Codex cannot change on an existing thread.
    pub(super) fn first_difference(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            ("settings.cwd", self.cwd != other.cwd),
            ("settings.instructions", self.instructions != other.instructions),
            ("settings.base_instructions", self.base_instructions != other.base_instructions),
            ("settings.sandbox", self.sandbox != other.sandbox),
            ("settings.approvals", self.approvals != other.approvals),
            ("settings.mcp_servers", self.mcp_servers != other.mcp_servers),
            ("shell, view_image, web_search and goals", self.features != other.features),
        ];
        differences.into_iter().find_map(|(field, differs)| differs.then_some(field))
    }

    /// For `thread/start` and `thread/resume` alike: a thread that is loaded again forgets most of this.
    pub(super) fn thread_params(&self) -> Value {
        let has = |feature| self.features.contains(&feature);
        json!({
            "model": self.model,
            "baseInstructions": self.base_instructions,
            "developerInstructions": self.instructions,
            "approvalPolicy": self.approvals,
            "config": {
                "features.shell_tool": has(Feature::Shell),
                "features.view_image": has(Feature::ViewImage),
                "features.goals": has(Feature::Goals),
                "features.multi_agent": false,
                // A session that opens before its first turn has no ticket, so nobody would pay for its cells.
                "features.code_mode_prewarm": false,
                // A script's results depend on the prefix that marks the tools of Codex's own servers.
                "features.non_prefixed_mcp_tool_names": false,
                // By default Codex retries for ever when it cannot reach the provider.
                "features.unbounded_connection_retries": false,
                "agents.enabled": false,
                // No caller could answer such a question.
                "tools.experimental_request_user_input.enabled": false,
                "web_search": if has(Feature::WebSearch) { "live" } else { "disabled" },
            },
        })
    }
}
