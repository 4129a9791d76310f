//! The tools that the host calls itself. Each kind implements `Upstream`. This module knows nothing of sessions.

pub mod config;
mod credentials;
mod mcp;
pub mod oauth;
mod session_catalog;
mod openapi;
mod registry;
mod secrets;
mod upstream;
mod toolbox;
mod view;
mod web;

pub use self::{
    credentials::Credentials,
    mcp::ANCESTORS_VARIABLE,
    session_catalog::SessionCatalog,
    registry::Upstreams,
    upstream::{UpstreamEvent, ConnectionId, ToolFilter, Upstream, UpstreamCall},
    toolbox::Toolbox,
};
