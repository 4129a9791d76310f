//! The operations of an OpenAPI description, as tools.

mod answer;
mod body;
mod document;
mod load;
mod operation;
mod parameter;
mod request;
mod schemas;
mod api;

pub use self::{load::SharedApi, api::ApiUpstream};
