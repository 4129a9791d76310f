//! A set that remembers only its newest ids.

use std::{
    borrow::Borrow,
    collections::{HashSet, VecDeque},
    hash::Hash,
};

pub const REMEMBERED_IDS: usize = 4096;

#[derive(Debug)]
pub struct Recent<T> {
    members: HashSet<T>,
    oldest_first: VecDeque<T>,
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self { members: HashSet::new(), oldest_first: VecDeque::new() }
    }
}

impl<T: Clone + Eq + Hash> Recent<T> {
    pub fn insert(&mut self, id: T) {
        if !self.members.insert(id.clone()) {
            return;
        }
        if self.oldest_first.len() == REMEMBERED_IDS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.members.remove(&oldest);
        }
        self.oldest_first.push_back(id);
    }

    pub fn contains<Q: Eq + Hash + ?Sized>(&self, id: &Q) -> bool
    where
        T: Borrow<Q>,
    {
        self.members.contains(id)
    }
}
