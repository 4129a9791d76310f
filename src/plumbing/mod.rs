//! Small helpers that know nothing of cells, callers or turns.

pub mod clock;
pub mod digest;
pub mod heavy;
pub mod http_client;
pub mod json;
pub mod last_warning;
pub mod loose_json;
pub mod queue;
pub mod recent;
pub mod reloading;
pub mod text_file;
pub mod wildcard;
