//! The declaration of one operation of an API, shortened until it fits a model's budget.

use cellhost_frames::{Schemas, ScriptRules, text::abridge};
use serde_json::{Value, json};

use super::{Detail, declare_tools};

/// About 4,000 tokens.
const BUDGET_BYTES: usize = 16 << 10;
const DESCRIPTION_BYTES: usize = 2 << 10;
const SHORTENED: &str = "\n// Shortened to fit: some comments are left out, and some nested types are `unknown`.";
/// The attempts after the first: how much detail, and how many levels of the input and of the output.
const SHORTER: [(Detail, usize, usize); 8] = [
    (Detail::Full, usize::MAX, 1),
    (Detail::Brief, usize::MAX, 2),
    (Detail::Brief, usize::MAX, 1),
    (Detail::Brief, 4, 1),
    (Detail::Brief, 3, 1),
    (Detail::Brief, 2, 1),
    (Detail::Brief, 2, 0),
    (Detail::Brief, 1, 0),
];

pub fn declare_operation(name: &str, description: &str, schemas: &Schemas) -> String {
    let description = abridge(description.into(), DESCRIPTION_BYTES, "…");
    let declare = |schemas: &Schemas, detail| {
        declare_tools([(name, &*description, schemas)], ScriptRules::default(), detail, BUDGET_BYTES - SHORTENED.len())
    };
    declare(schemas, Detail::Full).unwrap_or_else(|| {
        let [input, output] =
            [&schemas.input, &schemas.output].map(|json| serde_json::from_str(json).unwrap_or(Value::Null));
        let shorter = SHORTER.into_iter().find_map(|(detail, input_levels, output_levels)| {
            let input = if input_levels == usize::MAX { schemas.input.clone() } else { top(&input, input_levels) };
            declare(&Schemas { input, output: top(&output, output_levels), ..*schemas }, detail)
        });
        shorter.unwrap_or_else(|| format!("tools.{name}: {description}")) + SHORTENED
    })
}

fn top(root: &Value, levels: usize) -> String {
    let mut steps_left = 20_000;
    prune(root, root, levels, (&mut steps_left, 24)).to_string()
}

/// A copy with references filled in, and only `levels` levels of properties. The two limits end cycles of references.
fn prune(root: &Value, schema: &Value, levels: usize, (steps_left, depth_left): (&mut usize, usize)) -> Value {
    let Some(keywords) = schema.as_object().filter(|_| *steps_left > 0 && depth_left > 0) else { return json!({}) };
    *steps_left -= 1;
    let mut inner = |schema: &Value, levels| prune(root, schema, levels, (steps_left, depth_left - 1));
    if let Some(target) = schema["$ref"].as_str() {
        return inner(root.pointer(target.trim_start_matches('#')).unwrap_or(&Value::Null), levels);
    }
    let kept = keywords.iter().filter_map(|(keyword, value)| {
        let value = match (&**keyword, value) {
            ("$defs", _) => return None,
            ("properties" | "required" | "additionalProperties", _) if levels == 0 => return None,
            ("properties", Value::Object(named)) => {
                named.iter().map(|(name, schema)| (name.clone(), inner(schema, levels - 1))).collect()
            }
            ("additionalProperties", Value::Object(_)) => inner(value, levels - 1),
            ("items", Value::Object(_)) => inner(value, levels),
            ("anyOf" | "oneOf" | "allOf", Value::Array(parts)) => {
                parts.iter().map(|part| inner(part, levels)).collect()
            }
            _ => value.clone(),
        };
        Some((keyword.clone(), value))
    });
    kept.collect()
}
