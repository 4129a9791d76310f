//! Keeps Codex itself from running git, while its shell and its MCP servers still can.
//!
//! At each turn Codex runs `git status` in the turn's folder, outside its sandbox. git then runs the filters that
//! the repository's config names, and an earlier turn may have written that config. Codex has no setting to stop
//! this, so it gets a `git` on its `PATH` that refuses Codex and passes everyone else on to the real one.

use std::{env, fs, io::Write, os::unix::fs::OpenOptionsExt, path::Path};

use anyhow::Context;
use tokio::process::Command;

/// This variable is set in Codex's environment. Each thread's config empties it for the shell, and Codex does not pass
/// it to MCP servers.
pub const MARK: &str = "CODEX_GIT_WITHHELD";

const SCRIPT: &str = r#"#!/bin/sh
# Written by cellhost. It keeps Codex from running git outside its sandbox, in a folder that a turn has written.
[ -z "$CODEX_GIT_WITHHELD" ] || exit 1
set -f
IFS=:
for folder in $PATH; do
  if [ -x "$folder/git" ] && ! [ "$folder/git" -ef "$0" ]; then
    exec "$folder/git" "$@"
  fi
done
echo 'git: not found' >&2
exit 127
"#;

/// The script lives in Codex's home, which is the one folder that no turn may write.
pub fn install(codex: &mut Command) -> anyhow::Result<()> {
    let Some(home) = super::home::of_own_codex()? else { return Ok(()) };
    let folder = home.join("cellhost-bin");
    write_script(&folder).with_context(|| format!("writing to {}", folder.display()))?;
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    codex.env("PATH", env::join_paths([folder].into_iter().chain(env::split_paths(&path)))?).env(MARK, "1");
    Ok(())
}

/// Another host may be using the same home, so the file is replaced in one step.
fn write_script(folder: &Path) -> anyhow::Result<()> {
    let (script, draft) = (folder.join("git"), folder.join(uuid::Uuid::new_v4().to_string()));
    fs::create_dir_all(folder)?;
    fs::File::options().write(true).create_new(true).mode(0o755).open(&draft)?.write_all(SCRIPT.as_bytes())?;
    fs::rename(draft, &script)?;
    // On a volume that is mounted without the right to execute, the search of `PATH` would pass over the script.
    rustix::fs::access(&script, rustix::fs::Access::EXEC_OK).context("programs cannot be run from there")
}
