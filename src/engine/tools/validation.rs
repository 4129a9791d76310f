//! Holds a call's input against its tool's schema.
//!
//! A schema can take any amount of time and memory to check, so that happens here, within the cell's limits.

use std::{collections::BTreeMap, rc::Rc};

use jsonschema::{ValidationError, Validator, error::ValidationErrorKind};
use serde_json::{Value, json};

use super::dialects;
use crate::{
    content::abridge,
    engine::{cell, channel, world},
    json::pointer_key,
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
    dialects::compile(serde_json::from_str(schemas.checked_input()?).ok()?)
}

/// What is wrong by the branches of a union that the input comes nearest to.
fn nearest_branches(input: &Value, union: &ValidationError<'_>, branches: &[Vec<ValidationError<'_>>]) -> String {
    let distance = |errors: &&Vec<ValidationError<'_>>| {
        let is_other_type = |error: &ValidationError<'_>| {
            matches!(error.kind(), ValidationErrorKind::Type { .. }) && error.instance_path() == union.instance_path()
        };
        let is_other_variant =
            |error: &ValidationError<'_>| matches!(error.kind(), ValidationErrorKind::Constant { .. });
        (errors.iter().any(is_other_type), errors.iter().any(is_other_variant), errors.len())
    };
    let least = branches.iter().map(|errors| distance(&errors)).min();
    let nearest = branches.iter().filter(|errors| Some(distance(errors)) == least).filter_map(|errors| errors.first());
    nearest.take(SHOWN_PROBLEMS).map(|error| problem(input, error)).collect::<Vec<_>>().join(", or ")
}

/// Names the place as a script would, as in `input.rows[2].id`.
fn problem(input: &Value, error: &ValidationError<'_>) -> String {
    let (mut path, mut value) = ("input".to_owned(), input);
    for segment in error.instance_path().as_str().split('/').skip(1) {
        let key = pointer_key(segment);
        let index = key.parse::<usize>().ok().filter(|_| value.is_array());
        path += &index.map_or_else(|| member(&key), |index| format!("[{index}]"));
        value = index.map_or_else(|| &value[&key], |index| &value[index]);
    }
    let text = match error.kind() {
        ValidationErrorKind::Required { property: Value::String(key) } => format!("{path}{} is required", member(key)),
        ValidationErrorKind::AnyOf { context } | ValidationErrorKind::OneOfNotValid { context }
            if !context.is_empty() =>
        {
            nearest_branches(input, error, context)
        }
        _ => format!("{path}: {error}"),
    };
    abridge(text, PROBLEM_BYTES, "…")
}

fn member(key: &str) -> String {
    if crate::tools::is_identifier(key) { format!(".{key}") } else { format!("[{}]", Value::from(key)) }
}
