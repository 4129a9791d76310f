//! The operations of an OpenAPI description, as tools.

mod answer;
mod api;
mod body;
mod document;
mod load;
mod long_numbers;
mod operation;
mod parameter;
mod request;
mod schemas;

pub use self::{api::ApiUpstream, load::SharedApi};
