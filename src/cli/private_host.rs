//! `cellhost private-host`, which the packages start. It is `serve` on a socket that only this user can reach.
//!
//! Its arguments are the parent's process id and further flags. Its input is a line of JSON, in which `mcpServers` has
//! the definitions of servers or the path of their file, and `rules` has the rules.

use std::{env, ffi::OsString, fs, io, path::Path};

use anyhow::Context;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const ARGUMENT: &str = "private-host";
/// A socket's whole path must fit in 108 bytes.
const LONGEST_FOLDER: usize = 70;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Setup {
    #[serde(default)]
    mcp_servers: Value,
    rules: Option<Vec<toml::Table>>,
}

/// Both folders are removed when they are dropped.
pub struct PrivateHost {
    pub command_line: Vec<OsString>,
    pub socket_folder: TempDir,
    /// Its files may hold secrets, so drop it once they have been read.
    pub config_folder: TempDir,
}

pub fn prepare(parent: &OsString, flags: &[OsString]) -> anyhow::Result<PrivateHost> {
    // The input's end may never come, since a fork of the parent can hold the pipe open.
    let line = io::stdin().lines().next().transpose()?.unwrap_or_default();
    let setup: Setup = serde_json::from_str(&line).context("the rules or the MCP servers are malformed")?;
    let (socket_folder, config_folder) = (private_folder()?, private_folder()?);
    let listen = format!("--listen=grpc+unix://{}/socket", socket_folder.path().display());
    let mut command_line: Vec<OsString> = ["cellhost", "serve", &listen, "--parent-pid"].map(Into::into).into();
    command_line.push(parent.clone());

    let write = |name: &str, text: String| {
        let path = config_folder.path().join(name);
        fs::write(&path, text).map(|()| OsString::from(path))
    };
    match setup.mcp_servers {
        Value::String(path) => command_line.extend(["--mcp-config".into(), path.into()]),
        servers @ Value::Object(_) => {
            command_line
                .extend(["--mcp-config".into(), write("servers", json!({ "mcpServers": servers }).to_string())?]);
        }
        _ => {}
    }
    if let Some(rules) = setup.rules.filter(|rules| !rules.is_empty()) {
        let text = toml::Table::from_iter([("rules".to_owned(), rules.into())]).to_string();
        command_line.extend(["--config".into(), write("rules", text)?]);
    }
    command_line.extend_from_slice(flags);
    Ok(PrivateHost { command_line, socket_folder, config_folder })
}

fn private_folder() -> anyhow::Result<TempDir> {
    let usual = env::temp_dir();
    let needs_no_escapes =
        |path: &str| path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte));
    let suits_a_socket = usual.to_str().is_some_and(|path| path.len() <= LONGEST_FOLDER && needs_no_escapes(path));
    let parent = if suits_a_socket && usual.is_absolute() { &usual } else { Path::new("/tmp") };
    let only_this_user = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let made = tempfile::Builder::new().prefix("cellhost-").permissions(only_this_user).tempdir_in(parent);
    made.context("cannot make a folder for the host's socket")
}
