//! Sets up the connection to Codex, and the agent that uses it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use tracing::warn;

use super::{connection::Site, credentials::Credentials, listener::Listener};
use crate::{
    agent::{self, Agent, CellOwners, Feature, Hooks, Policy},
    app_server::{self, CodexLink, Target, checkup},
    codex_import,
    host::Host,
};

pub enum AppServer {
    Own(PathBuf),
    Attached { url: String, token_file: Option<PathBuf> },
}

pub struct TurnsConfig {
    pub app_server: AppServer,
    pub request_timeout: Duration,
    pub agent: agent::AgentConfig,
}

impl TurnsConfig {
    /// If this host starts Codex, it serves `code_mode` to that Codex on a loopback listener that serves nothing else.
    pub(super) async fn start(
        &self,
        host: Arc<Host>,
        cell_owners: Arc<CellOwners>,
        code_mode: Arc<Site>,
        credentials: Arc<Credentials>,
    ) -> anyhow::Result<Arc<Agent>> {
        let listener = matches!(self.app_server, AppServer::Own(_))
            .then(|| Listener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), None));
        let code_mode_url = listener.transpose()?.map(|listener| listener.serve(code_mode));
        let link = CodexLink::start(self.link_settings(code_mode_url)).await?;
        if link.is_attached && self.lets_turns_write() {
            warn!(
                "an attached Codex runs git outside its sandbox, in folders that turns can write; \
                 give it a PATH without git, or use --codex (see the page on security)"
            );
        }
        if let Some(connection) = link.connection() {
            let scope = self.checkup_scope();
            tokio::spawn(async move {
                checkup::problems(&connection, scope).await.iter().for_each(|problem| warn!("{problem}"));
            });
        }
        let config = self.agent.clone();
        let hooks = Hooks {
            find_caller: Box::new(move |name| credentials.still_allowed(name)),
            import: Box::new(move |store, disk| Box::pin(codex_import::from_codex(store, disk, config.clone()))),
        };
        Ok(Agent::start(link, host, cell_owners, hooks, self.agent.clone()))
    }

    fn lets_turns_write(&self) -> bool {
        self.agent.policies.all().any(Policy::lets_turns_write)
    }

    /// Returns Codex's version, and the problems that would keep it from running turns.
    pub async fn probe(&self) -> anyhow::Result<(String, Vec<String>)> {
        app_server::probe(&self.link_settings(None), self.checkup_scope()).await
    }

    fn checkup_scope(&self) -> checkup::Scope {
        let allows_shell = self.agent.policies.all().any(|policy| policy.features.contains(&Feature::Shell));
        checkup::Scope {
            shares_our_variables: matches!(self.app_server, AppServer::Own(_)),
            needs_sandbox: allows_shell || self.lets_turns_write(),
        }
    }

    fn link_settings(&self, code_mode_url: Option<String>) -> app_server::LinkOptions {
        app_server::LinkOptions {
            target: match &self.app_server {
                AppServer::Own(program) => Target::Spawn {
                    program: program.clone(),
                    code_mode_url,
                    withholds_git: self.lets_turns_write(),
                    hides_instructions: !self.agent.shares_instructions,
                },
                AppServer::Attached { url, token_file } => {
                    Target::Attach { url: url.clone(), token_file: token_file.clone() }
                }
            },
            request_timeout: self.request_timeout,
            shows_upstream_text: self.agent.shows_upstream_text,
            notifications: agent::NOTIFICATIONS,
        }
    }
}
