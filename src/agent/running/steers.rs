//! The requests that steer a running turn. The ledger has each before Codex gets it, so none is delivered twice.

use std::collections::HashMap;

use tokio::sync::oneshot;
use uuid::Uuid;

use super::saver::Books;
use crate::{
    agent::{
        live::{Reply, Steer, WAITING_STEERS},
        request::Input,
    },
    ledger::turns::ConversationKey,
    plumbing::recent::Recent,
};

#[derive(Default)]
pub struct Steers {
    /// Each comes with the turn's last event before it.
    waiting: HashMap<Uuid, (u64, Vec<oneshot::Sender<Reply>>)>,
    delivered: Recent<Uuid>,
}

impl Steers {
    /// Returns the input if the turn is to get it.
    pub async fn accept(
        &mut self,
        key: &ConversationKey,
        books: &Books,
        Steer { id, input, reply }: Steer,
    ) -> Option<(Uuid, Input)> {
        let answer = if self.delivered.contains(&id) {
            Reply::Delivered(0)
        } else if self.waiting.values().map(|(_, replies)| replies.len()).sum::<usize>() >= WAITING_STEERS {
            Reply::TooManySteers
        } else if let Some((_, replies)) = self.waiting.get_mut(&id) {
            replies.push(reply);
            return None;
        } else if books.store.note_steer(key, &books.log.serial, id, &input.digest()).await == Ok(true) {
            self.waiting.insert(id, (books.log.last_sequence(), vec![reply]));
            return Some((id, input.release()));
        } else {
            Reply::NotDelivered
        };
        _ = reply.send(answer);
        None
    }

    /// If the turn's outcome is in doubt, so is that of input which the model was not seen to get.
    pub async fn settle(&mut self, books: &Books, id: Uuid, is_delivered: bool, is_in_doubt: bool) {
        let Some((after, replies)) = self.waiting.remove(&id) else { return };
        let answer = if is_delivered {
            self.delivered.insert(id);
            Reply::Delivered(after)
        } else if !is_in_doubt && books.store.forget_steer(&books.log.serial, id).await.is_ok() {
            Reply::NotDelivered
        } else {
            Reply::InDoubt
        };
        replies.into_iter().for_each(|reply| _ = reply.send(answer));
    }
}
