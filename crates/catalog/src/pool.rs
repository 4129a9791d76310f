//! Schemas that many tools refer to. Each is held once, and joins a tool's schema only when that is needed whole.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use cellhost_frames::Schemas;

/// How much of the pool may join one schema. A reference to anything beyond that accepts any value.
const INPUT_BYTES: usize = 96 << 10;
const OUTPUT_BYTES: usize = 32 << 10;

/// A schema that others refer to as `#/$defs/NAME`.
#[derive(Debug)]
pub struct PooledSchema {
    pub name: String,
    pub json: String,
    /// The places in the pool of the schemas that this one refers to.
    pub uses: Vec<usize>,
}

/// The schemas of a pool that one tool's input and output refer to directly.
#[derive(Debug)]
pub struct PoolUses {
    pub pool: Arc<[PooledSchema]>,
    pub input: Vec<usize>,
    pub output: Vec<usize>,
}

impl PartialEq for PoolUses {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.pool, &other.pool) && self.input == other.input && self.output == other.output
    }
}

impl Eq for PoolUses {}

impl PoolUses {
    pub(crate) fn complete(&self, own: &Schemas) -> Schemas {
        Schemas {
            input: self.with_definitions(&own.input, &self.input, INPUT_BYTES),
            output: self.with_definitions(&own.output, &self.output, OUTPUT_BYTES),
            ..*own
        }
    }

    /// The nearest references come first, since they tell the most about a value.
    fn with_definitions(&self, schema: &str, uses: &[usize], mut room: usize) -> String {
        let Some(keywords) = schema.strip_prefix('{').filter(|_| !uses.is_empty()) else { return schema.into() };
        let (mut seen, mut waiting, mut members) = (HashSet::new(), VecDeque::from(uses.to_vec()), Vec::new());
        while let Some(place) = waiting.pop_front() {
            let Some(next) = self.pool.get(place).filter(|next| next.json.len() <= room && seen.insert(place)) else {
                continue;
            };
            room -= next.json.len();
            members.push(format!("\"{}\":{}", next.name, next.json));
            waiting.extend(&next.uses);
        }
        format!("{{\"$defs\":{{{}}},{keywords}", members.join(","))
    }
}
