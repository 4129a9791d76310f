//! Reads a schema that a caller gives as text.

use cellhost_frames::{Limit, MIB};
use serde_json::Value;

use crate::admission::Refusal;

const SCHEMA_BYTES: usize = MIB;

pub fn read_schema(field: &str, text: &str) -> Result<Value, Refusal> {
    if text.len() > SCHEMA_BYTES {
        return Err(Refusal::TooLarge { field: field.into(), limit: Limit::Schema(SCHEMA_BYTES) });
    }
    serde_json::from_str(text).map_err(|error| Refusal::invalid(field, format_args!("is not JSON: {error}")))
}
