//! Gets an answer to a turn although the replica that was sent it may be lost.

use std::time::Duration;

use tokio::time::Instant;

use crate::client::error::{Code, Refusal};

const PATIENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The host ignores a repeated answer, so it is sent until a replica takes it or refuses it.
pub async fn deliver<T, F: Future<Output = tonic::Result<T>>>(send: impl Fn() -> F) -> Result<(), Refusal> {
    let give_up_at = Instant::now() + PATIENCE;
    let mut pause = FIRST_PAUSE;
    loop {
        let Err(status) = send().await else { return Ok(()) };
        let refusal = Refusal::from_status(&status);
        let may_pass = refusal.is_connection_lost() || refusal.code == Code::UNAVAILABLE;
        if !may_pass || Instant::now() > give_up_at {
            return Err(refusal);
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

#[cfg(test)]
mod tests {
    use tonic::Status;

    #[tokio::test]
    async fn an_answer_is_sent_again_only_after_a_lost_connection() {
        let replies =
            std::cell::RefCell::new(vec![Ok(()), Err(Status::not_found("")), Ok(()), Err(Status::internal("h2"))]);
        let send = || std::future::ready(replies.borrow_mut().pop().unwrap());
        assert!(super::deliver(send).await.is_ok());
        assert!(super::deliver(send).await.is_err());
        assert_eq!(replies.borrow().len(), 1);
    }
}
