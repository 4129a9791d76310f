//! Sets up the link to Codex and the agent on it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use tonic::service::Routes;

use super::{accept, listen};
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
    pub(super) async fn start(&self, code_mode: Routes) -> anyhow::Result<Arc<Agent>> {
        let target = match &self.app_server {
            AppServer::Attached { url, token_file } => {
                Target::Attach { url: url.clone(), token_file: token_file.clone() }
            }
            AppServer::Own(program) => {
                let listener = listen(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
                let code_mode_url = format!("http://{}", listener.local_addr()?);
                tokio::spawn(accept(listener, code_mode));
                Target::Spawn { program: program.clone(), code_mode_url }
            }
        };
        let settings = app_server::Settings {
            target,
            request_timeout: self.request_timeout,
            shows_upstream_text: self.agent.shows_upstream_text,
            notifications: agent::NOTIFICATIONS,
        };
        Ok(Agent::new(Link::start(settings).await?, self.agent.clone()))
    }
}
