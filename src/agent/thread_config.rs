//! The parameters with which a thread is started or resumed. They keep from a caller's turns what is the operator's
//! or another caller's.

use std::{
    env,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};

use super::{
    error::AgentError,
    policy::{AgentConfig, Approvals, ConversationSettings, Feature, SandboxMode},
    workspace::{self, resolved},
};
use crate::{
    admission::Caller,
    app_server::{CodexHome, Connection, RpcError},
};

const PROFILE: &str = "cellhost";

pub async fn load_params(
    codex: &Connection,
    agent: &AgentConfig,
    caller: &Caller,
    settings: &ConversationSettings,
) -> Result<Value, RpcError> {
    // Codex reads its config and its skills again for each thread.
    let (own_config, own_skills) = tokio::try_join!(codex.config(), own_skills(codex, agent))?;
    let mut params = settings.thread_params();
    // Without this, Codex would load a thread on the provider that it began on, and say nothing.
    params["modelProvider"] = own_config["model_provider"].as_str().unwrap_or("openai").into();
    workspace::guard(&mut params, settings);
    if needs_profile(settings) {
        params["permissions"] = PROFILE.into();
        params["config"]["permissions"][PROFILE] = profile(codex, agent, caller, settings, &own_config);
    } else {
        params["sandbox"] = json!(settings.sandbox);
    }
    let config = &mut params["config"];
    if own_config["shell_environment_policy"]["inherit"].is_null() {
        // Codex would pass on all its variables, with the key of the model's provider.
        config["shell_environment_policy.inherit"] = "core".into();
    }
    if !own_skills.is_empty() {
        config["skills.config"] = own_skills.iter().map(|path| json!({ "path": path, "enabled": false })).collect();
    }
    if !agent.policies.of(caller).codex_mcp {
        // Codex has no switch for all its servers.
        for (server, _) in own_config["mcp_servers"].as_object().into_iter().flatten() {
            config["mcp_servers"][server] = json!({ "enabled": false });
        }
        config["features.apps"] = false.into();
        config["features.plugins"] = false.into();
    }
    Ok(params)
}

/// Refuses a turn that would get the operator's instructions, where they could not be hidden from Codex.
pub async fn check_instructions(codex: &Connection, agent: &AgentConfig, is_attached: bool) -> Result<(), AgentError> {
    let Some(home) = codex.home().filter(|_| !agent.shares_instructions) else { return Ok(()) };
    for file in home.instruction_files() {
        let exists = if is_attached {
            match codex.request::<Value>("fs/getMetadata", json!({ "path": file.to_string_lossy() })).await {
                Err(RpcError::Rejected(_)) => false,
                found => found.map(|_| true)?,
            }
        } else {
            file.exists()
        };
        if exists {
            let remedy = if is_attached { "remove it" } else { "restart the host, which then hides it" };
            return Err(AgentError::Denied(format!(
                "turns that would get the AGENTS.md in Codex's home; the operator must {remedy}, or pass \
                 --allow-codex-instructions"
            )));
        }
    }
    Ok(())
}

/// The paths of the skills that come from Codex's home or machine, unless the operator shares them.
async fn own_skills(codex: &Connection, agent: &AgentConfig) -> Result<Vec<Value>, RpcError> {
    if agent.shares_instructions {
        return Ok(Vec::new());
    }
    let listed = codex.request::<Value>("skills/list", json!({ "cwds": ["/"] })).await?;
    Ok(listed["data"][0]["skills"].as_array().into_iter().flatten().map(|skill| skill["path"].clone()).collect())
}

/// With a profile, Codex starts its sandbox for every thread, and most containers do not allow that. So a thread that
/// cannot get at a file goes without.
fn needs_profile(settings: &ConversationSettings) -> bool {
    let reads_files = [Feature::Shell, Feature::ViewImage].iter().any(|feature| settings.features.contains(feature));
    match settings.sandbox {
        SandboxMode::ReadOnly => reads_files || settings.approvals != Approvals::Never,
        SandboxMode::WorkspaceWrite => true,
        SandboxMode::DangerFullAccess => false,
    }
}

/// A permission profile of Codex's. Its denials hold for an approved command too.
fn profile(
    codex: &Connection,
    agent: &AgentConfig,
    caller: &Caller,
    settings: &ConversationSettings,
    own_config: &Value,
) -> Value {
    let home = codex.home().map(CodexHome::folder);
    let mut files = Map::new();
    let mut set = |path: &Path, access: &str| files.insert(path.to_string_lossy().into(), access.into());
    let private = agent.private_paths.iter().filter_map(|path| place_to_hide(path));
    for path in private.chain(home.map(Into::into)) {
        set(&path, "deny");
    }
    for folder in others_folders(agent, caller, home) {
        set(folder, "deny");
    }
    if let Some(home) = home {
        // Codex's installer puts the program there, and the sandbox runs it.
        set(&home.join("packages"), "read");
        if agent.shares_instructions {
            set(&home.join("skills"), "read");
        }
    }
    files.insert("glob_scan_max_depth".into(), 1.into());
    if settings.sandbox != SandboxMode::WorkspaceWrite {
        return json!({ "extends": ":read-only", "filesystem": files });
    }
    // A profile takes the place of these settings of the operator's.
    let operators = &own_config["sandbox_workspace_write"];
    for root in operators["writable_roots"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        files.entry(root).or_insert("write".into());
    }
    // Codex lets every writable turn write to the temporary folders too.
    let mut guarded = Vec::from_iter(agent.policies.all().flat_map(|policy| &policy.folders).map(|folder| &**folder));
    guarded.extend(home);
    let temporary =
        [(":slash_tmp", "/tmp".into(), "exclude_slash_tmp"), (":tmpdir", env::temp_dir(), "exclude_tmpdir_env_var")];
    for (name, folder, setting) in temporary {
        if operators[setting] == true || guarded.iter().any(|guarded| guarded.starts_with(resolved(&folder))) {
            files.insert(name.into(), "read".into());
        }
    }
    json!({ "extends": ":workspace", "filesystem": files, "network": { "enabled": operators["network_access"] == true } })
}

/// The path without links, also of a file that does not exist yet. `None` for a device, such as standard output.
fn place_to_hide(path: &Path) -> Option<PathBuf> {
    if path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        return None;
    }
    let absolute = std::path::absolute(path).ok()?;
    let Some(folder) = absolute.parent().and_then(|folder| folder.canonicalize().ok()) else { return Some(absolute) };
    // Kubernetes updates a secret by pointing this link at a new folder beside it, while threads stay loaded.
    if folder.join("..data").is_symlink() {
        return Some(folder);
    }
    absolute.canonicalize().ok().or_else(|| Some(folder.join(absolute.file_name()?)))
}

/// The folders that only other callers are allowed. One that holds the machine's programs or Codex is no caller's own.
fn others_folders<'a>(agent: &'a AgentConfig, caller: &Caller, home: Option<&Path>) -> Vec<&'a Path> {
    let own = &agent.policies.of(caller).folders;
    let mut shared = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    shared.extend(home.into_iter().chain(agent.program.as_deref()).map(resolved));
    let all = agent.policies.all().flat_map(|policy| &policy.folders).map(|folder| &**folder);
    all.filter(|folder| !own.iter().any(|own| own.starts_with(folder) || folder.starts_with(own)))
        .filter(|folder| !shared.iter().any(|shared| shared.starts_with(folder)))
        .collect()
}
