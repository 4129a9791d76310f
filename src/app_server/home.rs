//! Codex's home folder, which holds every conversation and the operator's own instructions.

use std::{
    env, fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::Context;
use tokio::process::Command;
use tracing::warn;

/// Codex gives these to every thread, and has no setting that turns them off.
const INSTRUCTIONS: [&str; 2] = ["AGENTS.override.md", "AGENTS.md"];
/// A folder in the home with a link to each of its entries but the instructions. It is never removed, because Codex
/// records the paths of histories through it.
const MIRROR: &str = "cellhost-home";
/// What Codex must find in the real home, even if it has not made it yet.
const SHARED_FOLDERS: [&str; 3] = ["sessions", "archived_sessions", "thread-writer-locks"];
const SHARED_FILES: [&str; 2] = ["config.toml", "auth.json"];

/// The path that Codex takes for its home.
pub struct CodexHome(pub(super) PathBuf);

impl CodexHome {
    /// The real folder, also if Codex has been given its mirror.
    pub fn folder(&self) -> &Path {
        self.0.parent().filter(|_| self.0.ends_with(MIRROR)).unwrap_or(&self.0)
    }

    /// Where Codex looks for the operator's instructions, before each turn.
    pub fn instruction_files(&self) -> [PathBuf; 2] {
        INSTRUCTIONS.map(|name| self.0.join(name))
    }

    /// Codex makes its histories and databases readable by every user of the machine.
    pub(super) fn make_private(&self) {
        let histories = SHARED_FOLDERS.map(|name| self.folder().join(name));
        if let Err(error) = close_to_others(self.folder()) {
            warn!("cannot keep other users out of {}: {error}", self.folder().display());
            // The root of a volume often belongs to another user.
            histories.iter().for_each(|folder| _ = fs::create_dir(folder));
        }
        histories.iter().for_each(|folder| _ = close_to_others(folder));
    }
}

/// Does nothing if there is no such folder on this machine.
fn close_to_others(folder: &Path) -> io::Result<()> {
    const STICKY: u32 = 0o1000;
    let Ok(mode) = fs::metadata(folder).map(|metadata| metadata.mode()) else { return Ok(()) };
    if mode & 0o077 == 0 {
        Ok(())
    } else if mode & STICKY != 0 || folder.parent().is_none() {
        Err(io::Error::other("it is a folder that everybody shares"))
    } else {
        fs::set_permissions(folder, fs::Permissions::from_mode(mode & 0o7700))
    }
}

/// The home of a Codex that this host starts. `None` if that is missing, which Codex reports itself.
pub fn of_own_codex() -> anyhow::Result<Option<PathBuf>> {
    let home = match env::var_os("CODEX_HOME").filter(|home| !home.is_empty()).map(PathBuf::from) {
        Some(home) if !home.is_dir() => return Ok(None),
        Some(home) => home,
        None => env::home_dir().context("neither CODEX_HOME nor HOME is set")?.join(".codex"),
    };
    Ok(Some(std::path::absolute(home)?))
}

/// If the home has instructions, gives Codex a mirror of it that lacks them.
pub fn hide_instructions(codex: &mut Command) -> anyhow::Result<()> {
    let has_instructions = |home: &PathBuf| INSTRUCTIONS.iter().any(|name| home.join(name).exists());
    let Some(home) = of_own_codex().ok().flatten().filter(has_instructions) else { return Ok(()) };
    let mirror = home.join(MIRROR);
    make_mirror(&home, &mirror).with_context(|| format!("writing to {}", mirror.display()))?;
    codex.env("CODEX_HOME", mirror).env("CODEX_SQLITE_HOME", env::var_os("CODEX_SQLITE_HOME").unwrap_or(home.into()));
    Ok(())
}

fn make_mirror(home: &Path, mirror: &Path) -> io::Result<()> {
    fs::create_dir_all(mirror)?;
    SHARED_FOLDERS.iter().try_for_each(|name| fs::create_dir_all(home.join(name)))?;
    let mut names = fs::read_dir(home)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.extend(SHARED_FILES.map(Into::into));
    for name in names {
        let is_database = name.to_string_lossy().contains(".sqlite");
        if is_database || name == MIRROR || INSTRUCTIONS.iter().any(|hidden| name == *hidden) {
            continue;
        }
        // A relative link still holds when the home is restored in another place.
        match symlink(Path::new("..").join(&name), mirror.join(&name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            linked => linked?,
        }
    }
    Ok(())
}
