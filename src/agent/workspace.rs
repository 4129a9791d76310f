//! Keeps Codex from acting on files that a turn may have written.
//!
//! When a thread is loaded, Codex reads `.codex/` in the thread's folder and in the folders above it, and starts
//! the MCP servers that it finds there, outside any sandbox. Marking the folder untrusted stops that, but also
//! hides `AGENTS.md`. So a thread is loaded in a folder that cannot exist, and each turn then names the real one.
//! Codex reads `AGENTS.md` from there, and no config.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    error::AgentError,
    policy::{ConversationSettings, Feature, SandboxMode},
};
use crate::app_server::git_guard;

/// Nobody can make a folder in `/proc`.
const NOWHERE: &str = "/proc/cellhost";

/// Adds the folder and its guards to the parameters of `thread/start` or `thread/resume`.
pub fn guard(params: &mut Value, settings: &ConversationSettings) {
    params["cwd"] = loading_folder(settings).into();
    let config = &mut params["config"];
    if let Some(cwd) = &settings.cwd {
        // These override the trust that Codex has recorded.
        for folder in cwd.ancestors() {
            config["projects"][&*folder.to_string_lossy()] = json!({ "trust_level": "untrusted" });
        }
        config["projects"][NOWHERE] = json!({ "trust_level": "trusted" });
    }
    // A skill in the folder can name MCP servers to install, and a snapshot runs the shell's start-up files.
    config["features.skill_mcp_dependency_install"] = false.into();
    config["features.shell_snapshot"] = false.into();
    config[format!("shell_environment_policy.set.{}", git_guard::MARK)] = "".into();
}

/// A thread with no folder works in `/`, because Codex would read the files in its own working folder as instructions.
pub fn loading_folder(settings: &ConversationSettings) -> &'static str {
    if settings.cwd.is_some() { NOWHERE } else { "/" }
}

/// Refuses a writable folder through which a turn could reach more than the operator allows.
pub fn check_writable(settings: &ConversationSettings, codex_home: Option<&Path>) -> Result<(), AgentError> {
    let Some(cwd) = writable_folder(settings) else { return Ok(()) };
    // The folder was stored with its links resolved, so a link in it now is one that somebody has put there since.
    if resolved(cwd) != cwd {
        return Err(AgentError::Denied("a writable cwd that has been replaced by a symbolic link".into()));
    }
    // Codex's home has the config, hooks, rules and plugins that Codex obeys outside its sandbox.
    if codex_home.map(resolved).is_some_and(|home| home.starts_with(cwd) || cwd.starts_with(&home)) {
        return Err(AgentError::Denied("a writable cwd that overlaps Codex's home folder".into()));
    }
    Ok(())
}

fn writable_folder(settings: &ConversationSettings) -> Option<&Path> {
    settings.cwd.as_deref().filter(|_| settings.sandbox == SandboxMode::WorkspaceWrite)
}

/// The writable folders of the loaded conversations.
///
/// Codex resolves a turn's `cwd` again for each command. Another conversation's shell in a parent folder could replace
/// that `cwd` with a link to anywhere, so two such conversations are never loaded together.
#[derive(Default)]
pub struct Claims(Mutex<Vec<Weak<Claim>>>);

pub struct Claim {
    folder: PathBuf,
    has_shell: bool,
}

impl Claims {
    /// The claim lasts until it is dropped.
    pub fn take(&self, settings: &ConversationSettings) -> Result<Option<Arc<Claim>>, AgentError> {
        let Some(folder) = writable_folder(settings) else { return Ok(None) };
        let new = Arc::new(Claim { folder: folder.into(), has_shell: settings.features.contains(&Feature::Shell) });
        let mut claims = self.0.lock();
        claims.retain(|claim| claim.strong_count() > 0);
        if claims.iter().filter_map(Weak::upgrade).any(|old| old.can_replace(&new) || new.can_replace(&old)) {
            return Err(AgentError::FolderInUse);
        }
        claims.push(Arc::downgrade(&new));
        Ok(Some(new))
    }
}

impl Claim {
    fn can_replace(&self, other: &Self) -> bool {
        self.has_shell && other.folder != self.folder && other.folder.starts_with(&self.folder)
    }
}

pub(super) fn resolved(folder: &Path) -> PathBuf {
    super::policy::resolve(folder).unwrap_or_else(|_| folder.into())
}
