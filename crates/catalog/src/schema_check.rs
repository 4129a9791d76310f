//! Compiles a caller's JSON Schema and holds a text against it, for turns that must answer in a given form.

use cellhost_frames::{SchemaCheck, text::abridge};
use serde_json::Value;

use crate::{input_check::InputCheck, undeclared::UndeclaredKey};

const PROBLEM_BYTES: usize = 1024;

/// Returns the places of the undeclared keys in a tool's input. The problem completes a sentence about the schema or, if there is one, about the instance.
pub fn check_schema(SchemaCheck { schema, instance, is_tool_input }: SchemaCheck) -> Result<Vec<String>, String> {
    if is_tool_input {
        let (Some(check), Ok(input)) =
            (InputCheck::new(&schema), instance.as_deref().map(serde_json::from_str).transpose())
        else {
            return Ok(Vec::new());
        };
        let undeclared = input.as_ref().map(|input| check.undeclared_keys(input)).unwrap_or_default();
        return check.problems(input.as_ref(), &[]).map_or_else(|| Ok(UndeclaredKey::places(&undeclared)), Err);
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
    checked.map(|()| Vec::new()).map_err(|problem| abridge(problem, PROBLEM_BYTES, "…"))
}
