//! Sets up the link to Codex and the agent on it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use super::{connection::Site, listener::Listener};
use crate::{
    agent::{self, Agent},
    app_server::{self, Link, Target},
};

pub enum AppServer {
    Own(PathBuf),
    Attached { url: String, token_file: Option<PathBuf> },
}

pub struct TurnsConfig {
    pub app_server: AppServer,
    pub request_timeout: Duration,
    pub agent: agent::Config,
}

impl TurnsConfig {
    /// A Codex of our own gets `code_mode` on a loopback listener that serves nothing else.
    pub(super) async fn start(&self, code_mode: Arc<Site>) -> anyhow::Result<Arc<Agent>> {
        let listener = matches!(self.app_server, AppServer::Own(_))
            .then(|| Listener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), None));
        let code_mode_url = listener.transpose()?.map(|listener| listener.serve(code_mode));
        Ok(Agent::new(Link::start(self.link_settings(code_mode_url)).await?, self.agent.clone()))
    }

    /// The release of Codex, if it can be reached.
    pub async fn probe(&self) -> anyhow::Result<String> {
        app_server::probe(&self.link_settings(None)).await
    }

    fn link_settings(&self, code_mode_url: Option<String>) -> app_server::Settings {
        app_server::Settings {
            target: match &self.app_server {
                AppServer::Own(program) => Target::Spawn { program: program.clone(), code_mode_url },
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
