//! The tools that the host calls itself. Each kind implements `Source`. This module knows nothing of sessions.

pub mod config;
mod credentials;
mod mcp;
pub mod oauth;
mod offer;
mod openapi;
mod registry;
mod secrets;
mod source;
mod toolbox;
mod view;
mod web;

pub use self::{
    credentials::Credentials,
    mcp::ANCESTORS_VARIABLE,
    offer::Offer,
    registry::Sources,
    source::{Aside, ConnectionId, Screen, Source, SourceCall},
    toolbox::Toolbox,
};
