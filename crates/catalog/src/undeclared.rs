//! Finds the keys of an input that its schema does not declare, although the schema may not forbid them.

use std::collections::HashSet;

use cellhost_frames::{LISTED_KEY_BYTES, LISTED_KEYS, text::abridge};
use serde_json::{Map, Value};

use crate::place::{Place, member_path};

/// How many are looked for. The items of an array count as one.
const MOST_FOUND: usize = 200;
const SHOWN_KEYS_BYTES: usize = 300;
/// Comparing longer names would be slow, and nobody mistypes them.
const NAME_BYTES: usize = 100;
/// Shorter names, such as `to` and `no`, are often one letter apart.
const SHORTEST_MISTYPED: usize = 4;

pub struct UndeclaredKey<'i> {
    /// As a script would name it, such as `input.rows[2].id`.
    pub path: String,
    pub key: &'i str,
    /// The object that has it.
    pub holder: &'i Map<String, Value>,
    /// A declared key that it is almost, and that the object lacks.
    pub meant: Option<String>,
    declared: Vec<String>,
}

impl UndeclaredKey<'_> {
    /// As a call lists them.
    pub fn places(keys: &[Self]) -> Vec<String> {
        keys.iter().take(LISTED_KEYS).map(|key| abridge(key.path.clone(), LISTED_KEY_BYTES, "…")).collect()
    }

    pub fn problem(&self) -> String {
        let path = abridge(self.path.clone(), SHOWN_KEYS_BYTES, "…");
        match &self.meant {
            Some(meant) => format!("{path} is not declared (did you mean {meant}?)"),
            None => {
                let declared = abridge(self.declared.join(", "), SHOWN_KEYS_BYTES, "…");
                format!("{path} is not declared (the keys there, nearest first: {declared})")
            }
        }
    }
}

pub fn find<'i>(root: &Place<'_>, input: &'i Value) -> Vec<UndeclaredKey<'i>> {
    let mut search = Search { steps: Vec::new(), seen: HashSet::new(), found: Vec::new() };
    search.visit(root, input);
    search.found
}

#[derive(Clone, Copy)]
enum Step<'i> {
    Key(&'i str),
    Index(usize),
}

struct Search<'i> {
    steps: Vec<Step<'i>>,
    /// The keys that lead to each find, without the indexes between them.
    seen: HashSet<Vec<&'i str>>,
    found: Vec<UndeclaredKey<'i>>,
}

impl<'i> Search<'i> {
    fn visit(&mut self, place: &Place<'_>, value: &'i Value) {
        if place.is_unknown() {
            return;
        }
        match value {
            Value::Array(items) => {
                let common = (!place.is_tuple()).then(|| place.item(0));
                for (index, item) in items.iter().enumerate().filter(|(_, item)| is_container(item)) {
                    self.steps.push(Step::Index(index));
                    match &common {
                        Some(common) => self.visit(common, item),
                        None => self.visit(&place.item(index), item),
                    }
                    self.steps.pop();
                }
            }
            Value::Object(members) => {
                let takes_any_key = place.takes_any_key();
                for (key, member) in members {
                    self.steps.push(Step::Key(key));
                    if !takes_any_key && !place.declares(key) {
                        self.note(place, members, key);
                    } else if is_container(member) {
                        self.visit(&place.member(key), member);
                    }
                    self.steps.pop();
                }
            }
            _ => {}
        }
    }

    fn note(&mut self, place: &Place<'_>, holder: &'i Map<String, Value>, key: &'i str) {
        let keys = self.steps.iter().filter_map(|step| if let Step::Key(key) = step { Some(*key) } else { None });
        if self.found.len() == MOST_FOUND || !self.seen.insert(keys.collect()) {
            return;
        }
        let mut path = String::from("input");
        for step in &self.steps {
            path += &match step {
                Step::Key(key) => member_path(key),
                Step::Index(index) => format!("[{index}]"),
            };
        }
        let meant = near_miss(key, place.keys().filter(|declared| !holder.contains_key(*declared)));
        self.found.push(UndeclaredKey {
            path,
            key,
            holder,
            meant: meant.map(Into::into),
            declared: by_likeness(key, place),
        });
    }
}

fn is_container(value: &Value) -> bool {
    value.is_object() || value.is_array()
}

fn by_likeness(key: &str, place: &Place<'_>) -> Vec<String> {
    let (key, mut seen) = (folded(key), HashSet::new());
    let unique = place.keys().filter(|declared| seen.insert(*declared));
    let mut scored: Vec<_> = unique.map(|declared| (strsim::jaro_winkler(&key, &folded(declared)), declared)).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.into_iter().map(|(_, declared)| declared.into()).collect()
}

/// The name that differs from `name` only in its case and separators or, failing that, in one letter.
pub fn near_miss<'n>(name: &str, names: impl Iterator<Item = &'n str>) -> Option<&'n str> {
    let name = folded(name);
    let distance = |other: &str| {
        let other = folded(other);
        let differs_in_digits = !name.matches(char::is_numeric).eq(other.matches(char::is_numeric));
        let is_short = name.len().max(other.len()) < SHORTEST_MISTYPED;
        let most = usize::from(!differs_in_digits && !is_short);
        Some(strsim::osa_distance(&name, &other)).filter(|distance| *distance <= most)
    };
    let near = names.filter_map(|other| Some((distance(other)?, other)));
    near.min_by_key(|(distance, _)| *distance).map(|(_, other)| other)
}

fn folded(name: &str) -> String {
    name[..name.floor_char_boundary(NAME_BYTES)].replace(['_', '-', ' '], "").to_lowercase()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::place::Schema;

    fn paths(schema: Value, input: Value) -> Vec<String> {
        find(&Schema::new(schema).root(), &input).into_iter().map(|found| found.path).collect()
    }

    #[test]
    fn branches_count_together_and_open_objects_take_any_key() {
        let (a, b) = (json!({ "properties": { "a": {} } }), json!({ "properties": { "b": {} } }));
        let input = json!({ "a": 1, "b": 2, "c": 3 });
        for (schema, undeclared) in [
            (a.clone(), &["input.b", "input.c"][..]),
            (json!({ "allOf": [a, b, { "type": "object" }] }), &["input.c"]),
            (json!({ "oneOf": [a, { "$ref": "#/$defs/b" }, { "type": "null" }], "$defs": { "b": b } }), &["input.c"]),
            (json!({ "properties": { "a": {} }, "required": ["b"], "anyOf": [{ "$ref": "#" }, {}] }), &["input.c"]),
            (json!({ "properties": { "a": {} }, "if": {}, "then": b }), &["input.c"]),
            (json!({ "anyOf": [a, { "type": "object" }] }), &[]),
            (json!({ "allOf": [a, { "$ref": "other.json" }] }), &[]),
            (json!({ "type": "object", "properties": {} }), &[]),
            (json!({ "properties": { "a": {} }, "additionalProperties": true }), &[]),
            (json!({ "properties": { "a": {} }, "patternProperties": { "^b": {} } }), &[]),
        ] {
            assert_eq!(paths(schema.clone(), input.clone()), undeclared, "{schema}");
        }
    }

    #[test]
    fn keys_are_found_at_any_depth_and_once_for_all_items() {
        let row = json!({ "properties": { "id": {} } });
        let schema = json!({ "additionalProperties": { "items": row, "prefixItems": [{}] } });
        let input = json!({ "a b": [{ "x": 1 }, { "id": { "y": 1 } }, { "x": 1 }, { "x": 1 }] });
        assert_eq!(paths(schema, input), [r#"input["a b"][2].x"#]);
    }

    #[test]
    fn a_near_miss_is_another_spelling_or_one_slip_of_the_pen() {
        let names = ["dryRun", "labels", "line1", "to", "subject"];
        for (name, meant) in [
            ("dry_run", Some("dryRun")),
            ("label", Some("labels")),
            ("subjcet", Some("subject")),
            ("To", Some("to")),
            ("line2", None),
            ("no", None),
            ("title", None),
        ] {
            assert_eq!(near_miss(name, names.into_iter()), meant, "{name}");
        }
    }
}
