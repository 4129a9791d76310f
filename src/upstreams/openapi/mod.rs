//! The operations of an OpenAPI description, as tools.

mod answer;
mod api;
mod body;
mod content;
mod document;
mod load;
mod long_numbers;
mod media;
mod multipart;
mod next_page;
mod operation;
mod outline;
mod parameter;
mod request;
mod schemas;
mod security;
mod slots;

pub use self::{api::ApiUpstream, load::SharedApi};
