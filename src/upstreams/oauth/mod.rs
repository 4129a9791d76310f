//! OAuth tokens for a server: those of a user who has logged in, or a service's own.

mod discovery;
mod flow;
mod http;
mod login;
mod login_file;
mod registration;
mod scopes;
mod site;
mod token_endpoint;

pub use self::{
    flow::LoginFlow,
    login::Login,
    scopes::missing_scopes,
    site::{OAuthOptions, Resource, SecurityScheme, Site},
};
