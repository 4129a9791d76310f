//! The values that outlive a cell.

use std::{collections::HashMap, sync::Arc};

use rpds::RedBlackTreeMapSync;

use crate::{
    json,
    limits::Limit,
    refusal::Refusal,
    sandbox::frame::{Failure, FailureKind, store_cost},
};

/// JSON text by key. A clone is a snapshot, and shares its structure with the original.
#[derive(Clone, Debug, Default)]
pub struct Store {
    values: RedBlackTreeMapSync<Arc<str>, Arc<str>>,
    bytes: usize,
}

impl Store {
    pub fn import(entries: impl IntoIterator<Item = (String, String)>, limit: usize) -> Result<Self, Refusal> {
        let mut store = Self::default();
        for (key, value) in entries {
            if store.bytes_with(&key, &value) > limit {
                return Err(Refusal::TooLarge { field: "store".into(), limit: Limit::Bytes("store", limit) });
            }
            json::check(&value).map_err(|error| {
                Refusal::invalid(format!("store[{key:.100?}]"), format_args!("is not JSON: {error}"))
            })?;
            store.insert(key.into(), value.into());
        }
        Ok(store)
    }

    pub fn export(&self) -> impl Iterator<Item = (String, String)> {
        self.values.iter().map(|(key, value)| (key.to_string(), value.to_string()))
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    fn bytes_with(&self, key: &str, value: &str) -> usize {
        self.bytes + store_cost(key, value) - self.values.get(key).map_or(0, |old| store_cost(key, old))
    }

    fn insert(&mut self, key: Arc<str>, value: Arc<str>) {
        self.bytes = self.bytes_with(&key, &value);
        self.values.insert_mut(key, value);
    }
}

/// A running cell's view of the store: a snapshot, and its own writes on top.
#[derive(Debug)]
pub struct Transaction {
    view: Store,
    writes: HashMap<Arc<str>, Arc<str>>,
    written_bytes: usize,
}

impl Transaction {
    pub fn begin(store: &Store) -> Self {
        Self { view: store.clone(), writes: HashMap::new(), written_bytes: 0 }
    }

    pub fn read(&self, key: &str) -> Option<Arc<str>> {
        self.view.values.get(key).cloned()
    }

    /// Says whether the write fitted.
    pub fn write(&mut self, key: String, value: String, limit: usize) -> bool {
        let fits = self.view.bytes_with(&key, &value) <= limit;
        if fits {
            let (key, value): (Arc<str>, Arc<str>) = (key.into(), value.into());
            self.view.insert(key.clone(), value.clone());
            self.written_bytes += value.len();
            self.written_bytes -= self.writes.insert(key, value).map_or(0, |old| old.len());
        }
        fits
    }

    pub fn written_bytes(&self) -> usize {
        self.written_bytes
    }

    /// Merges all the writes or, if other cells have used up the room meanwhile, none.
    pub fn commit(self, store: &mut Store, limit: usize) -> Result<(), Failure> {
        let mut merged = store.clone();
        for (key, value) in self.writes {
            merged.insert(key, value);
        }
        if merged.bytes > limit {
            let limit = Limit::Bytes("store", limit);
            let message = format!("nothing was stored: with what other cells stored meanwhile, it would pass {limit}");
            return Err(Failure::new(FailureKind::Store, message));
        }
        *store = merged;
        Ok(())
    }
}
