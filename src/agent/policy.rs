//! What a caller may ask of the agent, and what the operator allows.

use std::{
    collections::BTreeSet,
    path::{Component, Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::error::AgentError;
use crate::refusal::Refusal;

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

/// A conversation's settings. This is stored with its thread, so its JSON form is a format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub model: Option<String>,
    pub effort: Option<String>,
    pub cwd: Option<PathBuf>,
    pub instructions: Option<String>,
    pub sandbox: SandboxMode,
    pub approvals: Approvals,
    pub features: BTreeSet<Feature>,
}

/// What one request says of the settings.
#[derive(Debug, Default)]
pub struct Wishes {
    pub model: Option<String>,
    pub effort: Option<String>,
    pub cwd: Option<PathBuf>,
    pub instructions: Option<String>,
    pub sandbox: Option<SandboxMode>,
    pub approvals: Option<Approvals>,
    pub features: Vec<(Feature, bool)>,
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// With symbolic links resolved.
    pub folders: Vec<PathBuf>,
    pub sandboxes: Vec<SandboxMode>,
    pub features: Vec<Feature>,
    /// An approval lets a command out of its sandbox, so giving them is a privilege too.
    pub approvals: bool,
}

impl Policy {
    /// The settings of a turn in a conversation that has `stored`, or in a new one.
    pub(super) fn settle(&self, stored: Option<&Settings>, wishes: &Wishes) -> Result<Settings, AgentError> {
        let mut settings = stored.cloned().unwrap_or_default();
        settings.model = wishes.model.clone().or(settings.model);
        settings.effort = wishes.effort.clone().or(settings.effort);
        settings.cwd = wishes.cwd.as_deref().map(resolve).transpose()?.or(settings.cwd);
        settings.instructions = wishes.instructions.clone().or(settings.instructions);
        settings.sandbox = wishes.sandbox.unwrap_or(settings.sandbox);
        settings.approvals = wishes.approvals.unwrap_or(settings.approvals);
        for &(feature, wanted) in &wishes.features {
            _ = if wanted { settings.features.insert(feature) } else { settings.features.remove(&feature) };
        }
        // Stored settings are checked too, since the operator may allow less than before.
        self.check(&settings)?;
        // Codex would ignore these changes in silence.
        let changes = stored.into_iter().flat_map(|stored| {
            [
                ("settings.cwd", stored.cwd != settings.cwd),
                ("settings.instructions", stored.instructions != settings.instructions),
                ("settings.sandbox", stored.sandbox != settings.sandbox),
                ("settings.approvals", stored.approvals != settings.approvals),
                ("shell, view_image, web_search and goals", stored.features != settings.features),
            ]
        });
        match changes.into_iter().find(|&(_, changed)| changed) {
            Some((field, _)) => Err(AgentError::Fixed(field)),
            None => Ok(settings),
        }
    }

    fn check(&self, settings: &Settings) -> Result<(), AgentError> {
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
        Ok(())
    }
}

/// Follows symbolic links as far as the path exists. An attached app-server's folders may not, here.
pub fn resolve(path: &Path) -> Result<PathBuf, Refusal> {
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err(Refusal::invalid("settings.cwd", "must be an absolute path without \"..\""));
    }
    let resolved =
        path.ancestors().find_map(|known| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?)));
    Ok(resolved.unwrap_or_else(|| path.into()).components().collect())
}

impl Settings {
    /// For `thread/start` and `thread/resume` alike: a thread that is loaded again forgets most of this.
    pub(super) fn thread_params(&self) -> Value {
        let has = |feature| self.features.contains(&feature);
        json!({
            "model": self.model,
            // Not Codex's own folder, whose files would otherwise become instructions.
            "cwd": self.cwd.as_deref().unwrap_or(Path::new("/")).to_string_lossy(),
            "developerInstructions": self.instructions,
            "sandbox": self.sandbox,
            "approvalPolicy": self.approvals,
            "config": {
                "features.shell_tool": has(Feature::Shell),
                "features.view_image": has(Feature::ViewImage),
                "features.goals": has(Feature::Goals),
                "features.multi_agent": false,
                "agents.enabled": false,
                "web_search": if has(Feature::WebSearch) { "live" } else { "disabled" },
            },
        })
    }
}
