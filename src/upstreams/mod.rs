//! The tools that the host calls itself. Each kind implements `Upstream`. This module knows nothing of sessions.

mod call_timer;
pub mod config;
mod connections;
mod credentials;
mod gzip;
mod mcp;
pub mod oauth;
mod openapi;
mod registry;
mod secrets;
mod session_catalog;
mod toolbox;
mod upstream;
mod view;
mod web;

pub use self::{
    credentials::Credentials,
    mcp::ANCESTORS_VARIABLE,
    registry::{Upstreams, login_site},
    session_catalog::SessionCatalog,
    toolbox::Toolbox,
    upstream::{ConnectionId, ToolFilter, Upstream, UpstreamCall, UpstreamEvent},
};
