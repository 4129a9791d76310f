//! What a request can tell a turn. It is the same whether the request has reached the turn's host or another.

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc::error::TrySendError, oneshot};
use uuid::Uuid;

use super::log::{Reply, Steer, TurnLog};
use crate::agent::{request::Input, turn::Answer};

/// Each is safe to deliver twice.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Answer {
        question: Uuid,
        answer: Answer,
    },
    Steer {
        id: Uuid,
        input: Input,
    },
    Interrupt,
    /// Another host has a reader, which may be a `RunTurn` call that holds or detaches the turn.
    Watch {
        holder: Option<Uuid>,
        detach: bool,
    },
    Release(Uuid),
}

pub async fn deliver(log: &TurnLog, message: Message) -> Reply {
    match message {
        Message::Answer { question, answer } => return log.answer(question, answer),
        Message::Steer { .. } if log.is_queued() => return Reply::NotDelivered,
        Message::Steer { id, input } => {
            let (bytes, (reply, replied)) = (input.bytes(), oneshot::channel());
            return match log.steers.try_send(Steer { id, input: log.memory.hold(input, bytes), reply }) {
                Ok(()) => replied.await.unwrap_or(Reply::NotDelivered),
                Err(TrySendError::Full(_)) => Reply::TooManySteers,
                Err(TrySendError::Closed(_)) => Reply::NotDelivered,
            };
        }
        Message::Interrupt => log.stop.cancel(),
        Message::Watch { holder, detach } => {
            holder.inspect(|&holder| log.hold(holder, detach));
            log.note_watched();
            // The reader must not take a question for open that has been answered.
            if log.last_sequence() > 1 {
                log.save().await;
            }
        }
        Message::Release(holder) => log.release(holder),
    }
    Reply::Done
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::admission::Caller;

    #[test]
    fn a_steer_for_a_turn_that_has_just_ended_is_answered_at_once() {
        let (log, steers) = TurnLog::new(Uuid::new_v4(), "serial".into(), &Caller::default());
        log.begin(false);
        drop(steers);
        let steer = Message::Steer { id: Uuid::new_v4(), input: Input::new("more".into(), Vec::new()).unwrap() };
        assert!(matches!(deliver(&log, steer).now_or_never(), Some(Reply::NotDelivered)));
    }
}
