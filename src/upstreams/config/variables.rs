//! Fills in the variables that MCP clients allow in a server's entry.

use std::{
    collections::HashMap,
    env,
    path::{self, Path, PathBuf},
};

use tracing::warn;

pub struct Variables<'a> {
    /// The file and the server, for messages.
    pub place: String,
    pub workspace: PathBuf,
    /// Gemini CLI fills in `$NAME` anywhere.
    pub is_geminis: bool,
    /// The default values of VS Code's `inputs`.
    pub inputs: &'a HashMap<String, String>,
}

/// The project that a client would have open when it reads this file. A file for all projects gets the current folder.
pub fn workspace_of(file: &Path) -> PathBuf {
    let file = path::absolute(file).unwrap_or_else(|_| file.into());
    let is_hidden = |path: &&Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let project = file.ancestors().take(2).find(is_hidden).and_then(Path::parent);
    let project = project.filter(|project| env::home_dir().as_deref() != Some(project));
    project.map(Into::into).or_else(|| env::current_dir().ok()).unwrap_or_default()
}

impl Variables<'_> {
    /// Forms that no client knows stay as they are, since they may be meant for a shell.
    pub fn expand(&self, text: &str) -> String {
        self.fill(text, |_| self.is_geminis)
    }

    /// For a header or a variable, where no shell would fill in a `$NAME` at the start of a word.
    pub fn expand_words(&self, text: &str) -> String {
        self.fill(text, |before| self.is_geminis || before.is_empty() || before.ends_with([' ', ':']))
    }

    /// `takes_bare_name` is given the text before a `$NAME`.
    fn fill(&self, text: &str, takes_bare_name: impl Fn(&str) -> bool) -> String {
        let (mut filled, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once('$') {
            filled += before;
            let (name, tail) =
                after.split_at(after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(after.len()));
            let found = match after.strip_prefix('{').and_then(|braced| braced.split_once('}')) {
                Some((inside, tail)) => self.value_of(inside).zip(Some(tail)),
                None if is_name(name) && takes_bare_name(&filled) => self.of_host(name).zip(Some(tail)),
                None => None,
            };
            let (value, tail) = found.unwrap_or_else(|| ("$".into(), after));
            filled += &value;
            rest = tail;
        }
        filled + rest
    }

    /// The value of one of the host's own variables.
    pub fn of_host(&self, name: &str) -> Option<String> {
        env::var(name).inspect_err(|_| warn!("{}: the variable {name:?} is not set", self.place)).ok()
    }

    fn value_of(&self, inside: &str) -> Option<String> {
        let text = |path: &Path| Some(path.to_string_lossy().into_owned());
        if let Some((name, default)) = inside.split_once(":-") {
            return Some(env::var(name.trim_start_matches("env:")).unwrap_or_else(|_| default.into()));
        }
        match inside.split_once(':') {
            Some(("env", name)) => Some(self.of_host(name).unwrap_or_default()),
            Some(("input", id)) => Some(self.input(id)),
            Some(("credential", _)) => None,
            Some(("command" | "config" | "workspaceFolder", _)) => {
                warn!("{}: only an editor can fill in ${{{}}}, so it is left empty", self.place, inside.escape_debug());
                Some(String::new())
            }
            Some(_) => None,
            None => env::var(inside).ok().or_else(|| match inside {
                "workspaceFolder" | "workspaceRoot" | "workspacePath" | "CLAUDE_PROJECT_DIR" => text(&self.workspace),
                "workspaceFolderBasename" => text(self.workspace.file_name()?.as_ref()),
                "userHome" => text(&env::home_dir()?),
                "cwd" => text(&env::current_dir().ok()?),
                "pathSeparator" | "/" => Some("/".into()),
                name => is_name(name).then(|| self.of_host(name))?,
            }),
        }
    }

    /// An editor would ask the user. Here a variable of the same name gives the answer.
    fn input(&self, id: &str) -> String {
        let name = id.replace(|c: char| !c.is_ascii_alphanumeric(), "_").to_uppercase();
        env::var(&name).ok().or_else(|| self.inputs.get(id).cloned()).unwrap_or_else(|| {
            warn!(
                "{}: nobody can be asked for ${{input:{}}}, so it is left empty; set the variable {name}",
                self.place,
                id.escape_debug()
            );
            String::new()
        })
    }
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
