//! A call's input as far as its script's source shows it, and which errors in it are certain.

use std::collections::BTreeSet;

use jsonschema::{ValidationError, error::ValidationErrorKind};
use serde_json::Value;

/// Its sets hold JSON pointers.
#[derive(Debug, Default)]
pub struct PartialInput {
    /// It has `null` for each value that is computed, and `""` for each such text.
    pub json: Value,
    pub computed: BTreeSet<String>,
    /// Those of the computed values that are sure to be strings.
    pub texts: BTreeSet<String>,
    /// The objects and arrays that may get further members, as from a spread.
    pub incomplete: BTreeSet<String>,
}

impl PartialInput {
    /// Whether the error stands whatever the script computes.
    pub(crate) fn proves(&self, error: &ValidationError<'_>) -> bool {
        use ValidationErrorKind::*;
        let pointer = error.instance_path().as_str();
        let is_conditional = |keyword| matches!(keyword, "then" | "else" | "dependentSchemas" | "dependencies");
        if self.is_whole("") {
            return true;
        }
        if error.evaluation_path().as_str().split('/').any(is_conditional) {
            return false;
        }
        match error.kind() {
            AnyOf { context } | OneOfNotValid { context } => {
                context.iter().all(|errors| errors.iter().any(|error| self.proves(error)))
            }
            Type { .. } => !self.computed.contains(pointer) || self.texts.contains(pointer),
            Required { .. } => !self.incomplete.contains(pointer),
            AdditionalProperties { .. } => true,
            _ => self.is_whole(pointer),
        }
    }

    fn is_whole(&self, pointer: &str) -> bool {
        let inside = format!("{pointer}/");
        [&self.computed, &self.incomplete].iter().all(|gaps| {
            let next = gaps.range(inside.clone()..).next();
            !gaps.contains(pointer) && !next.is_some_and(|gap| gap.starts_with(&inside))
        })
    }
}
