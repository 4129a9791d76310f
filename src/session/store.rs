//! The values that outlive a cell.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use cellhost_frames::{Limit, store_cost, text::quote};
use cellhost_sandbox::{Allowance, Charge, Failure, FailureKind, Held};
use rpds::RedBlackTreeMapSync;

use super::journal::Load;
use crate::{
    admission::Refusal,
    plumbing::{heavy, json},
};

/// What an entry takes in memory besides its text: its node in the tree, and the headers of its allocations.
const NODE_BYTES: usize = 208;

/// JSON text by key. A clone is a snapshot, and shares its entries with the original.
///
/// Each entry carries its own charge, so it counts towards the caller's memory until the last snapshot that has it is
/// dropped.
#[derive(Clone, Debug, Default)]
pub struct Store {
    values: RedBlackTreeMapSync<Arc<str>, Held<Arc<str>>>,
    /// The size of the keys and values, as counted against the store's limit.
    bytes: usize,
}

impl Store {
    /// Returns the memory that these entries would take as a store. Refuses them if they exceed the store's limit.
    pub fn import_bytes(entries: &BTreeMap<String, String>, limit: usize) -> Result<usize, Refusal> {
        let bytes: usize = entries.iter().map(|(key, value)| store_cost(key, value)).sum();
        if bytes > limit {
            return Err(Refusal::TooLarge { field: "store".into(), limit: Limit::Store(limit) });
        }
        Ok(bytes + entries.len() * (NODE_BYTES - store_cost("", "")))
    }

    /// `reserved` shrinks as the entries get charges of their own.
    pub fn import(entries: BTreeMap<String, String>, reserved: Charge, payer: &Allowance) -> Result<Self, Refusal> {
        let mut store = Self::default();
        for (key, value) in entries {
            reserved.set(reserved.get().saturating_sub(key.len() + value.len() + NODE_BYTES));
            json::check(&value).map_err(|error| {
                Refusal::invalid(format!("store[{}]", quote(&key)), format_args!("is not JSON: {error}"))
            })?;
            store.insert(key.into(), value.into(), payer);
        }
        Ok(store)
    }

    pub fn export<T: FromIterator<(String, String)>>(&self) -> T {
        let entries = self.values.iter().map(|(key, value)| (key.to_string(), value.to_string()));
        heavy::run(self.memory_bytes(), || entries.collect())
    }

    pub fn entries(&self) -> Vec<(Arc<str>, Arc<str>)> {
        self.values.iter().map(|(key, value)| (key.clone(), Arc::clone(value))).collect()
    }

    /// About what the store, or an export of it, takes in memory.
    pub fn memory_bytes(&self) -> usize {
        self.bytes + self.values.size() * (NODE_BYTES - store_cost("", ""))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn bytes_with(&self, key: &str, value: &str) -> usize {
        self.bytes + store_cost(key, value) - self.values.get(key).map_or(0, |old| store_cost(key, old))
    }

    fn insert(&mut self, key: Arc<str>, value: Arc<str>, payer: &Allowance) {
        self.bytes = self.bytes_with(&key, &value);
        let bytes = key.len() + value.len() + NODE_BYTES;
        self.values.insert_mut(key, payer.hold(value, bytes));
    }
}

/// Freeing hundreds of thousands of entries takes long enough to stall other sessions.
impl Drop for Store {
    fn drop(&mut self) {
        const MANY_ENTRIES: usize = 20_000;
        if self.values.size() > MANY_ENTRIES {
            heavy::run(self.memory_bytes(), || self.values = RedBlackTreeMapSync::default());
        }
    }
}

/// A running cell's view of the store: a snapshot, and its own writes on top.
#[derive(Debug)]
pub struct Transaction {
    view: Store,
    written: HashSet<Arc<str>>,
    /// What keys outside the snapshot have given. A key gives the same each time, also in a replay.
    loaded: HashMap<Arc<str>, Option<Arc<str>>>,
    loaded_bytes: Charge,
    payer: Allowance,
}

impl Transaction {
    pub fn begin(store: &Store, payer: Allowance) -> Self {
        Self {
            view: store.clone(),
            written: HashSet::new(),
            loaded: HashMap::new(),
            loaded_bytes: payer.charge(0),
            payer,
        }
    }

    /// `None` if the key must be looked for elsewhere, and `Some(None)` if that has been done in vain.
    pub fn read(&self, key: &str) -> Option<Option<Arc<str>>> {
        let in_view = self.view.values.get(key).map(|value| Some(Arc::clone(value)));
        in_view.or_else(|| self.loaded.get(key).cloned())
    }

    /// Returns the size of all that has been loaded.
    pub fn note_loaded(&mut self, load: &Load) -> usize {
        self.loaded.insert(load.key.clone(), load.json.clone());
        self.loaded_bytes.set(self.loaded_bytes.get() + load.bytes());
        self.loaded_bytes.get()
    }

    pub fn has_loaded(&self) -> bool {
        !self.loaded.is_empty()
    }

    /// The snapshot with the cell's writes.
    pub fn view(&self) -> &Store {
        &self.view
    }

    pub fn writes(&self) -> Vec<(Arc<str>, Arc<str>)> {
        let entry = |key: &Arc<str>| Some((key.clone(), Arc::clone(self.view.values.get(key)?)));
        self.written.iter().filter_map(entry).collect()
    }

    pub fn has_written(&self) -> bool {
        !self.written.is_empty()
    }

    /// What the keys that it has written had given before.
    pub fn loads_overwritten(&self) -> Vec<(Arc<str>, Option<Arc<str>>)> {
        self.written.iter().filter_map(|key| Some((key.clone(), self.loaded.get(key)?.clone()))).collect()
    }

    /// Says whether the write fitted.
    pub fn write(&mut self, key: String, value: String, limit: usize) -> bool {
        let fits = self.view.bytes_with(&key, &value) <= limit;
        if fits {
            let key: Arc<str> = key.into();
            self.view.insert(key.clone(), value.into(), &self.payer);
            self.written.replace(key);
        }
        fits
    }

    /// Merges all the writes into `store`, or none if other cells have used up the room meanwhile. Their memory is
    /// charged to `payer` from then on.
    pub fn commit(self, store: &mut Store, limit: usize, payer: &Allowance) -> Result<(), Failure> {
        if self.written.is_empty() {
            return Ok(());
        }
        let mut merged = store.clone();
        heavy::run(self.written.len() * NODE_BYTES, || {
            let Self { mut view, written, .. } = self;
            for key in written {
                let Some(value) = view.values.get(&key).map(|value| Arc::clone(value)) else { continue };
                // Taken out first, so that the entry is never charged twice.
                view.values.remove_mut(&key);
                merged.insert(key, value, payer);
            }
        });
        if merged.bytes > limit {
            let limit = Limit::Store(limit);
            let message = format!("nothing was stored: with what other cells stored meanwhile, it would pass {limit}");
            return Err(Failure::new(FailureKind::Store, message));
        }
        *store = merged;
        Ok(())
    }
}
