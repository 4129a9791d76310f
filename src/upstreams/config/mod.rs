//! What the operator says of servers, and of who may use them.

mod access;
mod client_file;
mod entry;
mod env_file;
mod fields;
mod grant;
mod guard;
mod variables;

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use sha2::{Digest, Sha256};
use url::Url;

pub use self::{client_file::read_client_files, entry::Entry, grant::Grant, guard::Guard};
use super::{credentials::Templates, oauth::OAuthOptions};

/// Asks for every server that the caller may use.
pub const ALL_SERVERS: &str = "*";

#[derive(Default)]
pub struct UpstreamsConfig {
    pub servers: BTreeMap<String, Arc<Spec>>,
    /// What is wrong with each entry that was left out.
    pub faulty_entries: Vec<String>,
    /// The grants of callers that have no list of their own.
    pub grants: Vec<Grant>,
    pub grants_by_caller: HashMap<String, Vec<Grant>>,
    pub connections: usize,
    pub timeouts: Timeouts,
    pub login_folder: PathBuf,
    /// The host has an MCP front, through which a server's questions can reach a user.
    pub relays_questions: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Timeouts {
    pub start: Duration,
    pub call: Duration,
    pub idle: Duration,
}

impl UpstreamsConfig {
    pub fn grants_of(&self, caller: &str) -> &[Grant] {
        self.grants_by_caller.get(caller).unwrap_or(&self.grants)
    }

    pub fn start_time(&self, spec: &Spec) -> Duration {
        spec.start_time.unwrap_or(self.timeouts.start)
    }

    pub fn call_time(&self, spec: &Spec) -> Duration {
        spec.call_time.unwrap_or(self.timeouts.call)
    }

    /// The folder of logins, and the files that hold servers' variables.
    pub fn secret_paths(&self) -> impl Iterator<Item = PathBuf> {
        let env_files = self.servers.values().filter_map(|spec| match &spec.kind {
            Kind::Stdio(program) => program.env_file.clone(),
            _ => None,
        });
        env_files.chain([self.login_folder.clone()])
    }

    pub fn lists_this_process(&self) -> bool {
        self.servers
            .values()
            .any(|spec| matches!(&spec.kind, Kind::Stdio(program) if super::mcp::is_listed_in(&program.listed_in)))
    }
}

pub struct Spec {
    pub kind: Kind,
    pub guard: Guard,
    pub start_time: Option<Duration>,
    pub call_time: Option<Duration>,
    /// An HTTP server gets the handshake first, as a stdio server does.
    pub prefers_handshake: bool,
}

impl Spec {
    /// A digest of the server's command or URL. Two config files may give one name to different servers.
    pub fn digest(&self) -> String {
        let parts: Vec<&str> = match &self.kind {
            Kind::Stdio(program) => {
                let command = program.command.to_str().unwrap_or_default();
                std::iter::once(command).chain(program.args.iter().map(String::as_str)).collect()
            }
            Kind::Http(url, _) => vec![url.as_str()],
            Kind::Api(api, _) => vec![api.description.as_str(), api.url.as_ref().map_or("", Url::as_str)],
        };
        hex::encode(&Sha256::digest(parts.join("\0"))[..16])
    }
}

pub enum Kind {
    Stdio(Program),
    Http(Url, Access),
    Api(ApiSpec, Access),
}

pub struct Program {
    pub command: PathBuf,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The file that some of `env` came from.
    pub env_file: Option<PathBuf>,
    pub cwd: Option<PathBuf>,
    pub listed_in: PathBuf,
}

pub struct ApiSpec {
    /// A `file:` URL, or one on the web.
    pub description: Url,
    /// Replaces the servers at the top of the description.
    pub url: Option<Url>,
}

#[derive(Default)]
pub struct Access {
    pub templates: Templates,
    pub oauth: Option<OAuthOptions>,
}
