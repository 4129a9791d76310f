//! Compiles a caller's JSON Schema and holds a text against it, for turns that must answer in a given form.

use cellhost_frames::{SchemaCheck, text::abridge};
use serde_json::Value;

const PROBLEM_BYTES: usize = 1024;

/// The problem completes a sentence about the schema or, if there is one, about the instance.
pub fn check_schema(SchemaCheck { schema, instance, is_tool_input }: SchemaCheck) -> Result<(), String> {
    if is_tool_input {
        return crate::InputCheck::new(&schema)
            .and_then(|check| check.problems(instance.as_deref()))
            .map_or(Ok(()), Err);
    }
    let parse = |text: &str| serde_json::from_str::<Value>(text).map_err(|error| format!("is not JSON: {error}"));
    let checked = parse(&schema).and_then(|schema| {
        let validator = jsonschema::options().offline().build(&schema);
        let validator = validator.map_err(|error| format!("is not a usable schema: {}", error.masked()))?;
        let Some(instance) = instance else { return Ok(()) };
        validator
            .validate(&parse(&instance)?)
            .map_err(|error| format!("breaks the schema at \"{}\": {}", error.instance_path(), error.masked()))
    });
    checked.map_err(|problem| abridge(problem, PROBLEM_BYTES, "…"))
}
