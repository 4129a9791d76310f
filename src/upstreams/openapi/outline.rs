//! What an object's schema says of its properties, through every `$ref` and `allOf`.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

use serde_json::Value;

use super::document::Document;

/// How deep references are followed.
const MOST_LEVELS: usize = 16;

#[derive(Clone, Default)]
pub struct Outline {
    defined: HashSet<String>,
    read_only: HashSet<String>,
    required: HashSet<String>,
    /// It takes no property but those that it lists.
    is_closed: bool,
    pub has_discriminator: bool,
}

impl Outline {
    /// Whether a request does without a required name: only the server sets it, or nobody could.
    pub fn spares(&self, name: &str) -> bool {
        self.read_only.contains(name) || (self.is_closed && !self.defined.contains(name))
    }

    /// Whether one of its parts would still require, by itself, a name that the whole spares.
    pub fn spares_more_than(&self, part: &Self) -> bool {
        part.required.iter().any(|name| self.spares(name) && !part.spares(name))
    }

    pub fn add(&mut self, other: &Self) {
        self.defined.extend(other.defined.iter().cloned());
        self.read_only.extend(other.read_only.iter().cloned());
        self.required.extend(other.required.iter().cloned());
        self.is_closed |= other.is_closed;
        self.has_discriminator |= other.has_discriminator;
    }
}

/// It works out each reference once.
pub struct Outlines<'a, 'd> {
    document: &'a Document<'d>,
    has_read_only: bool,
    by_reference: HashMap<String, Rc<Outline>>,
    read_only_by_reference: HashMap<String, bool>,
    level: usize,
}

impl<'a, 'd> Outlines<'a, 'd> {
    pub fn new(document: &'a Document<'d>) -> Self {
        Self {
            document,
            has_read_only: document.mentions("\"readOnly\""),
            by_reference: HashMap::new(),
            read_only_by_reference: HashMap::new(),
            level: 0,
        }
    }

    pub fn of(&mut self, schema: &Value) -> Outline {
        let mut outline = Outline {
            is_closed: schema["additionalProperties"] == false && schema["patternProperties"].is_null(),
            has_discriminator: !schema["discriminator"].is_null(),
            ..Outline::default()
        };
        let required = schema["required"].as_array().into_iter().flatten();
        outline.required.extend(required.filter_map(Value::as_str).map(String::from));
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            outline.defined.insert(name.clone());
            if self.has_read_only && self.is_read_only(property) {
                outline.read_only.insert(name.clone());
            }
        }
        if let Some(reference) = schema["$ref"].as_str() {
            outline.add(&self.at(reference));
        }
        for part in schema["allOf"].as_array().into_iter().flatten() {
            outline.add(&self.of(part));
        }
        outline
    }

    pub fn at(&mut self, reference: &str) -> Rc<Outline> {
        if !self.by_reference.contains_key(reference) && self.level < MOST_LEVELS {
            // This ends a circle of references.
            self.by_reference.insert(reference.into(), Rc::default());
            let outline = self.below(reference, Self::of);
            self.by_reference.insert(reference.into(), Rc::new(outline));
        }
        self.by_reference.get(reference).cloned().unwrap_or_default()
    }

    fn is_read_only(&mut self, schema: &Value) -> bool {
        if let Some(is_read_only) = schema["readOnly"].as_bool() {
            return is_read_only;
        }
        let mut parts = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
        parts.any(|part| self.is_read_only(part))
            || schema["$ref"].as_str().is_some_and(|reference| self.is_read_only_at(reference))
    }

    fn is_read_only_at(&mut self, reference: &str) -> bool {
        if !self.read_only_by_reference.contains_key(reference) && self.level < MOST_LEVELS {
            self.read_only_by_reference.insert(reference.into(), false);
            let is_read_only = self.below(reference, Self::is_read_only);
            self.read_only_by_reference.insert(reference.into(), is_read_only);
        }
        self.read_only_by_reference.get(reference) == Some(&true)
    }

    fn below<T>(&mut self, reference: &str, examine: fn(&mut Self, &Value) -> T) -> T {
        self.level += 1;
        let found = examine(self, &self.document.at(reference));
        self.level -= 1;
        found
    }
}
