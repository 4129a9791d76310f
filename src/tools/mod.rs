//! The tools that a cell may call: the catalog, what a model is told of it, and MCP servers.

mod catalog;
mod declarations;
mod description;
pub mod mcp;
mod search;

pub use self::{
    catalog::{Catalog, Definition, Tool, ToolKind, is_identifier},
    declarations::{Declarations, Detail, local_pointer, summary},
    description::{Description, exec_input_schema},
    search::search,
};
