//! Holds a call's input against its tool's schema.
//!
//! A schema can take any amount of time and memory to check, so only a cell's process may use this.

use std::collections::BTreeMap;

use cellhost_frames::text::abridge;
use jsonschema::{ValidationError, error::ValidationErrorKind};
use serde_json::{Value, json};

use crate::{
    dialects::{self, Compiled},
    partial_input::PartialInput,
    place::{Place, Schema, member_path},
    pointer::pointer_key,
    undeclared::{self, UndeclaredKey},
};

const SHOWN_PROBLEMS: usize = 5;
const PROBLEM_BYTES: usize = 400;

pub struct InputCheck {
    compiled: Compiled,
    schema: Schema,
}

impl InputCheck {
    /// `None` for a schema that does not compile. That is the tool's fault and not the script's, so it refuses nothing.
    pub fn new(schema: &str) -> Option<Self> {
        let schema: Value = serde_json::from_str(schema).ok()?;
        Some(Self { compiled: dialects::compile(schema.clone())?, schema: Schema::new(schema) })
    }

    pub fn root(&self) -> Place<'_> {
        self.schema.root()
    }

    pub fn undeclared_keys<'i>(&self, input: &'i Value) -> Vec<UndeclaredKey<'i>> {
        undeclared::find(&self.root(), input)
    }

    /// What is wrong with the input's JSON text, if anything is.
    pub fn problems_in_text(&self, input: Option<&str>) -> Option<String> {
        self.problems(input.map(serde_json::from_str).transpose().ok()?.as_ref(), &[])
    }

    /// What is wrong with the input, if anything is. `wrong_keys` come first.
    pub fn problems(&self, input: Option<&Value>, wrong_keys: &[UndeclaredKey<'_>]) -> Option<String> {
        match input {
            Some(input) => self.describe(input, wrong_keys, &|_| true),
            None if self.compiled.validator.is_valid(&Value::Null) => None,
            None => self.describe(&json!({}), wrong_keys, &|_| true),
        }
    }

    /// What is wrong with the input whatever its script computes.
    pub fn certain_problems(&self, input: &PartialInput, wrong_keys: &[UndeclaredKey<'_>]) -> Option<String> {
        self.describe(&input.json, wrong_keys, &|error| input.proves(error))
    }

    fn describe(&self, input: &Value, wrong_keys: &[UndeclaredKey<'_>], counts: Counts<'_>) -> Option<String> {
        let Compiled { validator, is_partial } = &self.compiled;
        let mut problems: Vec<_> = wrong_keys.iter().take(SHOWN_PROBLEMS).map(UndeclaredKey::problem).collect();
        if !validator.is_valid(input) {
            let is_told = |error: &ValidationError<'_>| match error.kind() {
                ValidationErrorKind::AdditionalProperties { unexpected } => {
                    unexpected.iter().all(|key| wrong_keys.iter().any(|wrong| wrong.key == key))
                }
                _ => false,
            };
            let errors = validator.iter_errors(input).filter(|error| !is_partial || is_certain(error));
            let errors = errors.filter(|error| counts(error) && !is_told(error));
            problems.extend(errors.take(SHOWN_PROBLEMS).map(|error| problem(input, &error, counts)));
        }
        (!problems.is_empty()).then(|| problems.join("; "))
    }
}

/// Tells the errors that count from those that are about a placeholder.
type Counts<'a> = &'a dyn Fn(&ValidationError<'_>) -> bool;

/// Whether an error stands whatever the unchecked parts of the schema would have said. Those parts accept
/// everything, so an error is in doubt if it comes from a subschema that matched.
fn is_certain(error: &ValidationError<'_>) -> bool {
    use ValidationErrorKind::*;
    let is_conditional = |keyword| matches!(keyword, "then" | "else" | "maxContains");
    match error.kind() {
        OneOfMultipleValid { .. } | Not { .. } | UnevaluatedItems { .. } | UnevaluatedProperties { .. } => false,
        _ if error.evaluation_path().as_str().split('/').any(is_conditional) => false,
        AnyOf { context } | OneOfNotValid { context } => context.iter().all(|errors| errors.iter().any(is_certain)),
        _ => true,
    }
}

type Branch<'a, 'i> = Vec<&'a ValidationError<'i>>;

/// The branches of a union, with those of the unions directly inside it.
fn branches<'a, 'i>(union: &'a ValidationError<'i>, counts: Counts<'_>) -> Vec<Branch<'a, 'i>> {
    let (ValidationErrorKind::AnyOf { context } | ValidationErrorKind::OneOfNotValid { context }) = union.kind() else {
        return Vec::new();
    };
    let flattened = |errors: &'a Vec<ValidationError<'i>>| match &errors[..] {
        [inner] if inner.instance_path() == union.instance_path() => branches(inner, counts),
        _ => Vec::new(),
    };
    let counted = |errors: &'a Vec<ValidationError<'i>>| vec![errors.iter().filter(|error| counts(error)).collect()];
    context
        .iter()
        .flat_map(|errors| Some(flattened(errors)).filter(|inner| !inner.is_empty()).unwrap_or_else(|| counted(errors)))
        .collect()
}

/// The path of the input's field, if the error says that the field has none of the values that a branch allows.
fn mismatched_field<'a>(union: &ValidationError<'_>, error: &'a ValidationError<'_>) -> Option<&'a str> {
    let is_mismatch = matches!(error.kind(), ValidationErrorKind::Constant { .. } | ValidationErrorKind::Enum { .. });
    let path = error.instance_path().as_str();
    (is_mismatch && path.rsplit_once('/')?.0 == union.instance_path().as_str()).then_some(path)
}

/// What is wrong by the branches of a union that the input comes nearest to.
fn nearest_branches(
    input: &Value,
    union: &ValidationError<'_>,
    branches: &[Branch<'_, '_>],
    counts: Counts<'_>,
) -> String {
    // The discriminating field is the one whose value rules out the most branches. A field that allows only one
    // value in a branch is more likely to be it than a field with a choice of values.
    let mut fields = BTreeMap::<&str, (usize, usize)>::new();
    for error in branches.iter().flatten() {
        if let Some(field) = mismatched_field(union, error) {
            let has_choice = matches!(error.kind(), ValidationErrorKind::Enum { options } if !options[1].is_null());
            let (fixed, all) = fields.entry(field).or_default();
            (*fixed, *all) = (*fixed + usize::from(!has_choice), *all + 1);
        }
    }
    let discriminator = fields.into_iter().max_by_key(|&(_, counts)| counts).map(|(field, _)| field);
    let rules_out =
        |error: &&ValidationError<'_>| discriminator.is_some() && mismatched_field(union, error) == discriminator;
    let is_other_type = |error: &&ValidationError<'_>| {
        matches!(error.kind(), ValidationErrorKind::Type { .. }) && error.instance_path() == union.instance_path()
    };
    let distance = |errors: &Branch<'_, '_>| {
        let is_ruled_out = errors.iter().any(rules_out);
        (errors.iter().any(is_other_type), is_ruled_out, if is_ruled_out { 0 } else { errors.len() })
    };
    let least = branches.iter().map(distance).min();
    let nearest = branches.iter().filter(|errors| Some(distance(errors)) == least);
    let first_errors = nearest.filter_map(|errors| errors.iter().find(|error| rules_out(error)).or(errors.first()));
    let mut problems: Vec<_> = first_errors.take(SHOWN_PROBLEMS).map(|error| problem(input, error, counts)).collect();
    problems.dedup();
    problems.join(", or ")
}

/// Names the place as a script would, as in `input.rows[2].id`.
fn problem(input: &Value, error: &ValidationError<'_>, counts: Counts<'_>) -> String {
    let (mut path, mut value) = ("input".to_owned(), input);
    for segment in error.instance_path().as_str().split('/').skip(1) {
        let key = pointer_key(segment);
        let index = key.parse::<usize>().ok().filter(|_| value.is_array());
        path += &index.map_or_else(|| member_path(&key), |index| format!("[{index}]"));
        value = index.map_or_else(|| &value[&key], |index| &value[index]);
    }
    let text = match error.kind() {
        ValidationErrorKind::Required { property: Value::String(key) } => {
            format!("{path}{} is required", member_path(key))
        }
        // The crate names only two of the choices.
        ValidationErrorKind::Enum { options } => {
            format!("{path}: {} is not one of {options}", abridge(error.instance().to_string(), PROBLEM_BYTES / 3, "…"))
        }
        _ if let branches @ [_, ..] = &branches(error, counts)[..] => nearest_branches(input, error, branches, counts),
        _ => format!("{path}: {error}"),
    };
    abridge(text, PROBLEM_BYTES, "…")
}
