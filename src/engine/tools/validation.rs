//! Holds a call's input against its tool's schema.
//!
//! A schema can take any amount of time and memory to check, so that happens here, within the cell's limits.

use std::{collections::BTreeMap, rc::Rc};

use jsonschema::{ValidationError, Validator, error::ValidationErrorKind};
use serde_json::{Value, json};

use crate::{
    content::abridge,
    engine::{cell, channel, world},
    sandbox::frame::{Answer, Report},
};

const SHOWN_PROBLEMS: usize = 5;
const PROBLEM_BYTES: usize = 400;

/// By tool. `None` takes any input.
pub type Validators = BTreeMap<usize, Option<Rc<Validator>>>;

/// Why the call must not be sent, if it must not.
pub fn refusal(tool: usize, input: Option<&str>) -> Option<String> {
    cell::with(|cell| cell.checks_inputs).then_some(())?;
    Some(world::lookup(|| check(tool, input).unwrap_or_default())).filter(|refusal| !refusal.is_empty())
}

fn check(tool: usize, input: Option<&str>) -> Option<String> {
    let validator = cell::with(|cell| cell.validators.get(&tool).cloned()).unwrap_or_else(|| {
        let validator = compile(tool).map(Rc::new);
        cell::with(|cell| cell.validators.insert(tool, validator.clone()));
        validator
    })?;
    let input = match input {
        Some(json) => serde_json::from_str(json).ok()?,
        None if validator.is_valid(&Value::Null) => return None,
        None => json!({}),
    };
    (!validator.is_valid(&input)).then_some(())?;
    let problems: Vec<_> =
        validator.iter_errors(&input).take(SHOWN_PROBLEMS).map(|error| problem(&input, &error)).collect();
    let name = cell::with(|cell| cell.tools.lines().nth(tool).map(str::to_owned))?;
    Some(format!("tools.{name} was not called: {}. describeTool(\"{name}\") shows its input.", problems.join("; ")))
}

/// A schema that does not compile is the tool's fault and not the script's, so it refuses nothing.
fn compile(tool: usize) -> Option<Validator> {
    let Answer::Defined { schemas, .. } = channel::ask(&Report::Define { tool }) else { return None };
    let mut schema = serde_json::from_str(schemas.checked_input()?).ok()?;
    drop_remote_references(&mut schema);
    jsonschema::options().offline().should_validate_formats(false).build(&schema).ok()
}

fn drop_remote_references(schema: &mut Value) {
    match schema {
        Value::Object(members) => {
            members.retain(|key, value| match (&**key, value.as_str()) {
                ("$ref", Some(target)) => target.starts_with('#'),
                ("$schema", Some(dialect)) => dialect.contains("://json-schema.org/draft"),
                _ => true,
            });
            members.values_mut().for_each(drop_remote_references);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_remote_references),
        _ => {}
    }
}

/// Names the place as a script would, as in `input.rows[2].id`.
fn problem(input: &Value, error: &ValidationError<'_>) -> String {
    let (mut path, mut value) = ("input".to_owned(), input);
    for segment in error.instance_path().as_str().split('/').skip(1) {
        let key = segment.replace("~1", "/").replace("~0", "~");
        let index = key.parse::<usize>().ok().filter(|_| value.is_array());
        path += &index.map_or_else(|| member(&key), |index| format!("[{index}]"));
        value = index.map_or_else(|| &value[&key], |index| &value[index]);
    }
    let text = match error.kind() {
        ValidationErrorKind::Required { property: Value::String(key) } => format!("{path}{} is required", member(key)),
        _ => format!("{path}: {error}"),
    };
    abridge(text, PROBLEM_BYTES, "…")
}

fn member(key: &str) -> String {
    if crate::tools::is_identifier(key) { format!(".{key}") } else { format!("[{}]", Value::from(key)) }
}
