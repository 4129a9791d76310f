//! Tells whether the target of a `$ref` is the same type in two tools' schemas, so that it is declared once.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
};

use serde_json::Value;

use crate::pointer::local_pointer;

/// A type that leads to more others than this is shared only between equal schemas, which bounds the work.
const MOST_REACHED: usize = 256;

pub struct Fingerprints<'a> {
    root: &'a Value,
    /// By pointer: the hash of the text there, and the pointers that the text refers to.
    targets: HashMap<String, (u64, BTreeSet<String>)>,
}

impl<'a> Fingerprints<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, targets: HashMap::new() }
    }

    /// Covers the pointer, what is there, and all that can be reached from there.
    pub fn of(&mut self, pointer: &str) -> u64 {
        let (mut reached, mut waiting) = (BTreeSet::from([pointer.to_owned()]), vec![pointer.to_owned()]);
        let mut hasher = DefaultHasher::new();
        while let Some(next) = waiting.pop() {
            let (hash, references) = self.target(&next);
            (&next, hash).hash(&mut hasher);
            if reached.len() + references.len() > MOST_REACHED {
                self.target("").0.hash(&mut hasher);
                break;
            }
            waiting.extend(references.iter().filter(|reference| reached.insert((*reference).clone())).cloned());
        }
        hasher.finish()
    }

    fn target(&mut self, pointer: &str) -> &(u64, BTreeSet<String>) {
        self.targets.entry(pointer.into()).or_insert_with(|| {
            let (schema, mut references) = (self.root.pointer(pointer).unwrap_or(&Value::Null), BTreeSet::new());
            collect_references(schema, self.root, &mut references);
            let mut hasher = DefaultHasher::new();
            schema.hash(&mut hasher);
            (hasher.finish(), references)
        })
    }
}

fn collect_references(value: &Value, root: &Value, found: &mut BTreeSet<String>) {
    found.extend(value["$ref"].as_str().and_then(|target| local_pointer(target, root)).map(Into::into));
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    members.chain(value.as_array().into_iter().flatten()).for_each(|part| collect_references(part, root, found));
}
