//! One server's entry in a config file, with the keys of every common MCP client.

use std::{
    collections::{BTreeMap, HashMap},
    path::{self, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;
use url::Url;

use super::{
    ALL_SERVERS, Access, ApiSpec, Guard, Kind, Program, Spec,
    access::{read_headers, read_oauth, read_url, web_url, without_credentials},
    fields::Fields,
    guard::FileLists,
    variables::{Variables, workspace_of},
};
use crate::{
    admission::MAX_ID_BYTES,
    plumbing::{clock::FOREVER, text_file},
    upstreams::credentials::Templates,
};

pub struct Entry {
    pub name: String,
    pub value: Value,
    pub file: PathBuf,
    pub lines: HashMap<String, usize>,
    /// It is in cellhost's own config file, where a mistake stops the start.
    pub is_strict: bool,
    pub inputs: HashMap<String, String>,
    pub lists: FileLists,
}

struct Reader<'a> {
    entry: &'a Entry,
    fields: Fields,
    variables: Variables<'a>,
}

impl Entry {
    pub fn place(&self) -> String {
        format!("{}: the MCP server {:?}", self.file.display(), self.name)
    }

    /// `None` for a server that is not to be used.
    pub fn resolve(&self) -> anyhow::Result<Option<Spec>> {
        let values = self.value.as_object().context("it must be a table of settings")?.clone();
        let mut fields = Fields { place: self.place(), values, lines: self.lines.clone(), known: Vec::new() };
        if (fields.flag("disabled")? == Some(true)) | (fields.flag("enabled")? == Some(false)) {
            return Ok(None);
        }
        let kinds = [fields.text("type")?, fields.text("transport")?, fields.text("transportType")?];
        if let Some(kind) = kinds.into_iter().flatten().find(|kind| matches!(&**kind, "sse" | "ws")) {
            fields.warn(format_args!(
                "it is left out: its type is {kind}, and only stdio and streamable HTTP are spoken"
            ));
            return Ok(None);
        }
        ensure!(
            (1..=MAX_ID_BYTES).contains(&self.name.len()) && self.name != ALL_SERVERS,
            "its name must be of 1 to {MAX_ID_BYTES} bytes, and not *"
        );
        let is_geminis = self.file.components().any(|part| part.as_os_str() == ".gemini");
        let variables =
            Variables { is_geminis, place: self.place(), workspace: workspace_of(&self.file), inputs: &self.inputs };
        Reader { entry: self, fields, variables }.spec().map(Some)
    }
}

impl Reader<'_> {
    fn spec(mut self) -> anyhow::Result<Spec> {
        let guard = Guard::read(&mut self.fields, self.entry.lists.clone())?;
        let (start_time, call_time) = self.times()?;
        let urls = [self.fields.text("httpUrl")?, self.fields.text("serverUrl")?, self.fields.text("url")?];
        let url = urls.into_iter().flatten().next().map(|url| self.variables.expand(&url));
        let mut templates = Templates::default();
        let url = url.map(|url| read_url(&url, &mut templates)).transpose()?;
        let kind =
            match (self.expanded("command")?.filter(|command| !command.is_empty()), url, self.expanded("openapi")?) {
                (Some(command), None, None) => Some(Kind::Stdio(self.program(command)?)),
                (None, Some(url), None) => Some(Kind::Http(url, self.access(templates)?)),
                (None, url, Some(description)) => {
                    let file = || {
                        Url::from_file_path(self.beside(&description)?).map_err(|()| anyhow!("its openapi is no path"))
                    };
                    Some(Kind::Api(
                        ApiSpec { description: web_url(&description).map_or_else(file, Ok)?, url },
                        self.access(templates)?,
                    ))
                }
                _ => None,
            };
        let prefers_handshake = self.fields.flag("handshake")?.unwrap_or_default();
        // A note for the reader of the file is not meant to have an effect.
        self.fields.take_if("description", Value::is_string);
        self.fields.finish(self.entry.is_strict)?;
        Ok(Spec {
            kind: kind.context("it needs either a command or a url")?,
            guard,
            start_time,
            call_time,
            prefers_handshake,
        })
    }

    fn expanded(&mut self, key: &'static str) -> anyhow::Result<Option<String>> {
        self.fields.text(key)?.map(|text| without_credentials(self.variables.expand(&text))).transpose()
    }

    fn beside(&self, path: &str) -> anyhow::Result<PathBuf> {
        let in_home = path.strip_prefix("~/").zip(std::env::home_dir()).map(|(path, home)| home.join(path));
        let beside = in_home.unwrap_or_else(|| self.entry.file.with_file_name(path));
        // An editor's file means the workspace, which is the folder above its own.
        let in_workspace = Some(self.variables.workspace.join(path)).filter(|other| {
            !beside.exists()
                && other.exists()
                && self.entry.file.canonicalize().is_ok_and(|file| file.starts_with(&self.variables.workspace))
        });
        Ok(path::absolute(in_workspace.unwrap_or(beside))?)
    }

    fn times(&mut self) -> anyhow::Result<(Option<Duration>, Option<Duration>)> {
        let fields = &mut self.fields;
        let start =
            fields.number("startup_timeout_sec")?.or(fields.number("startup_timeout_ms")?.map(|millis| millis / 1e3));
        let is_geminis = self.variables.is_geminis;
        let unclear = fields.number("timeout")?.map(|number| {
            let (seconds, unit) = if is_geminis || number >= 1e3 { (number / 1e3, "milliseconds") } else { (number, "seconds") };
            if !is_geminis {
                fields.warn(format_args!("clients differ on the unit of \"timeout\", and {number} is taken as {unit}; tool_timeout_sec leaves no doubt"));
            }
            seconds
        });
        let time = |seconds: Option<f64>| {
            let seconds = seconds.filter(|seconds| *seconds > 0.0)?;
            Some(Duration::try_from_secs_f64(seconds).unwrap_or(FOREVER).min(FOREVER))
        };
        Ok((time(start), time(fields.number("tool_timeout_sec")?.or(unclear))))
    }

    fn program(&mut self, mut command: String) -> anyhow::Result<Program> {
        let args = self
            .fields
            .list("args")?
            .into_iter()
            .flatten()
            .map(|argument| without_credentials(self.variables.expand(&argument)));
        let mut args: Vec<_> = args.collect::<Result<_, _>>()?;
        // A file from Windows starts npx and its like through that system's shell.
        if matches!(&*command, "cmd" | "cmd.exe") && args.len() > 1 && args[0].eq_ignore_ascii_case("/c") {
            command = args.drain(..2).next_back().unwrap_or_default();
        }
        let mut env = BTreeMap::new();
        let env_file = self.expanded("envFile")?.map(|file| self.beside(&file)).transpose()?;
        if let Some(file) = &env_file {
            let unread;
            (env, unread) = super::env_file::parse(&text_file::read(file)?);
            unread.iter().for_each(|line| {
                self.fields.warn(format_args!("{}, line {line}: expected NAME=value", file.display()))
            });
        }
        let passed_on = self.fields.take_if("env_vars", Value::is_array).unwrap_or_default();
        for name in passed_on
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|one| one.as_str().or(one["name"].as_str()).map(String::from))
        {
            env.extend(self.variables.of_host(&name).map(|value| (name, value)));
        }
        for (name, value) in self.fields.pairs("env")? {
            env.insert(name, without_credentials(self.variables.expand_words(&value))?);
        }
        // An editor starts a server in its workspace, so the arguments may name files that are only there.
        let workspace = self.variables.workspace.clone();
        let needs_workspace = args.iter().any(|path| !Path::new(path).exists() && workspace.join(path).is_file())
            && !args.iter().any(|path| Path::new(path).exists() && !workspace.join(path).exists());
        Ok(Program {
            command: if command.contains('/') { self.beside(&command)? } else { command.into() },
            args,
            env,
            env_file,
            cwd: self
                .expanded("cwd")?
                .map(|folder| self.beside(&folder))
                .transpose()?
                .or(needs_workspace.then_some(workspace)),
            listed_in: self.entry.file.canonicalize().unwrap_or_else(|_| self.entry.file.clone()),
        })
    }

    fn access(&mut self, mut templates: Templates) -> anyhow::Result<Access> {
        templates.headers = read_headers(&mut self.fields, &self.variables)?;
        Ok(Access { templates, oauth: read_oauth(&mut self.fields, &self.variables, self.entry.is_strict)? })
    }
}
