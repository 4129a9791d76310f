//! What the cell knows of each of its tools.

use std::sync::Arc;

use cellhost_frames::{Answer, Report, Schemas};

use crate::{cell, channel};

pub fn name(tool: usize) -> Option<String> {
    cell::with(|cell| cell.tools.lines().nth(tool).map(String::from))
}

/// A replay may be told something else, so what the script can see of this must go through `world::lookup`.
pub fn schemas(tool: usize) -> Option<Arc<Schemas>> {
    cell::with(|cell| cell.schemas.get(&tool).cloned()).unwrap_or_else(|| {
        let Answer::Defined { schemas, .. } = channel::ask(&Report::Define { tool }) else { return None };
        cell::with(|cell| cell.schemas.insert(tool, schemas.clone()));
        schemas
    })
}
