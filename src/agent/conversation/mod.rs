//! One conversation: its plain state, and the task that drives that state and talks to Codex.

mod calls;
mod commands;
mod consents;
mod copies;
mod history;
mod kit;
mod notes;
mod queue;
mod record;
mod start;
mod state;
mod subscription;
mod task;
#[cfg(test)]
mod tests;
mod thread;
mod waiters;

pub use self::{
    commands::{Command, Description},
    copies::Drafts,
    history::{Page, list_turns},
    start::Started,
    task::ConversationTask,
    thread::{CONVERSATION, LISTING, THREAD_NAME, listing_key},
};
