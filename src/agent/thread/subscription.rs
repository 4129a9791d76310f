//! The events of one thread, from one connection to Codex.

use std::sync::Arc;

use crate::{
    app_server::{Connection, Incoming},
    plumbing::queue,
};

pub struct Subscription {
    pub codex: Arc<Connection>,
    /// It ends when the connection breaks.
    pub events: queue::Receiver<Incoming>,
    thread: String,
}

impl Subscription {
    pub fn new(codex: Arc<Connection>, thread: &str) -> Self {
        Self { events: codex.follow(thread), codex, thread: thread.into() }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.codex.unfollow(&self.thread, &self.events);
    }
}
