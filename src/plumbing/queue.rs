//! A queue that is bounded in bytes and whose sender never waits.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use tokio_stream::Stream;

#[derive(Debug, PartialEq, Eq)]
pub struct Full;

struct State<T> {
    items: VecDeque<(T, usize)>,
    room: usize,
    /// One of the two ends has been dropped.
    closed: bool,
    receiver: Option<Waker>,
    sender: Option<Waker>,
}

pub struct Sender<T>(Arc<Mutex<State<T>>>);
pub struct Receiver<T>(Arc<Mutex<State<T>>>);

pub fn bounded<T>(bytes: usize) -> (Sender<T>, Receiver<T>) {
    let state = State { items: VecDeque::new(), room: bytes, closed: false, receiver: None, sender: None };
    let shared = Arc::new(Mutex::new(state));
    (Sender(shared.clone()), Receiver(shared))
}

impl<T> Sender<T> {
    /// Queues an item that holds `bytes` on the heap. With the receiver gone, it is discarded.
    pub fn send(&self, item: T, bytes: usize) -> Result<(), Full> {
        let weight = bytes.saturating_add(size_of::<(T, usize)>());
        let mut state = self.0.lock();
        if !state.closed {
            state.room = state.room.checked_sub(weight).ok_or(Full)?;
            state.items.push_back((item, weight));
            wake(&mut state.receiver);
        }
        Ok(())
    }

    pub fn feeds(&self, receiver: &Receiver<T>) -> bool {
        Arc::ptr_eq(&self.0, &receiver.0)
    }

    /// Discards what is queued and ends the stream with `last`.
    pub fn abort(&self, last: T) {
        let mut state = self.0.lock();
        state.items = VecDeque::from([(last, 0)]);
        state.closed = true;
        wake(&mut state.receiver);
    }

    /// Resolves when the receiver has been dropped or the stream aborted.
    pub async fn closed(&self) {
        poll_fn(|cx| {
            let mut state = self.0.lock();
            state.sender = Some(cx.waker().clone());
            if state.closed { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

impl<T> Stream for Receiver<T> {
    type Item = T;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        let mut state = self.0.lock();
        if let Some((item, weight)) = state.items.pop_front() {
            state.room += weight;
            return Poll::Ready(Some(item));
        }
        if state.closed {
            return Poll::Ready(None);
        }
        // Free the capacity left over from a burst, so that an idle session does not keep it.
        state.items.shrink_to(4);
        state.receiver = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.closed = true;
        wake(&mut state.receiver);
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.closed = true;
        state.items = VecDeque::new();
        wake(&mut state.sender);
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

#[cfg(test)]
mod tests {
    use tokio_stream::StreamExt;

    use super::*;

    #[tokio::test]
    async fn room_returns_as_items_are_taken() {
        let (sender, mut receiver) = bounded(1000);
        assert_eq!(sender.send('a', 600), Ok(()));
        assert_eq!(sender.send('b', 600), Err(Full));
        assert_eq!(receiver.next().await, Some('a'));
        assert_eq!(sender.send('c', 600), Ok(()));
        drop(sender);
        assert_eq!(receiver.collect::<Vec<_>>().await, ['c']);
    }

    #[test]
    fn empty_items_fill_it_too() {
        let (sender, _receiver) = bounded(1000);
        assert!((0..1000).any(|_| sender.send((), 0).is_err()));
    }
}
