//! Tools as a model and a script see them: definitions, declarations, search and input checks.
//!
//! It knows neither tokio nor the engine, so that the server and a cell's process can both use it.

mod catalog;
mod declarations;
mod description;
mod dialects;
mod input_check;
mod overview;
mod partial_input;
mod place;
mod pointer;
mod pool;
mod references;
mod schema_check;
mod search;
mod tool;
mod undeclared;
mod words;

pub use self::{
    catalog::{Catalog, ServerNote},
    declarations::{Detail, declare_operation, declare_tools, summary},
    description::{BudgetTooSmall, Description, exec_input_schema},
    input_check::InputCheck,
    partial_input::PartialInput,
    place::{BytesFormat, Place, Schema, member_path},
    pool::{PoolUses, PooledSchema},
    references::{holds_data, holds_named_schemas},
    schema_check::check_schema,
    search::SearchIndex,
    tool::{Definition, Route, Tool, ToolKind, identifier},
    undeclared::{UndeclaredKey, near_miss},
};
