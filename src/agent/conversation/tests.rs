//! Drives a conversation's state without Codex, with a clock that jumps.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt};
use proptest::prelude::*;
use serde_json::{Value, json, value::to_raw_value};

use super::{state::Conversation, thread::Thread};
use crate::{
    agent::{
        events::Event,
        turn::{Origin, Output, tests::setup},
    },
    app_server::Responder,
};

const IDLE_TIME: Duration = Duration::from_secs(300);

/// The count of the `Rc` shows whether the conversation still holds its subscription.
type Tested = Conversation<Rc<()>, u32>;

fn thread() -> Thread {
    Thread::new("T".into(), Default::default(), String::new(), true)
}

fn send(conversation: &mut Tested, now: Instant, method: &str, params: Value, responder: Option<Responder>) {
    let raw = to_raw_value(&params).unwrap();
    conversation.handle_message(now, method, serde_json::from_str(raw.get()).unwrap(), &raw, responder);
}

/// Runs a turn after which the thread has used `total` tokens, and returns the tokens of that turn.
fn run_turn(conversation: &mut Tested, now: Instant, id: &str, total: u64) -> u64 {
    conversation.begin_turn(now, setup(Origin::Adopted, false), || 0).unwrap();
    send(conversation, now, "turn/started", json!({ "turnId": id }), None);
    let usage = json!({ "turnId": id, "tokenUsage": { "total": { "totalTokens": total } } });
    send(conversation, now, "thread/tokenUsage/updated", usage, None);
    send(conversation, now, "turn/completed", json!({ "turn": { "id": id, "status": "completed" } }), None);
    let Some(Output::Event(Event::Result(result))) = conversation.parts().active.unwrap().turn.poll_output() else {
        panic!("the turn has no result")
    };
    conversation.end_turn(now).unwrap();
    result.usage.unwrap().total_tokens
}

#[test]
fn turns_count_their_own_tokens_and_are_not_adopted_again() {
    let (began, later) = (Instant::now(), Instant::now() + IDLE_TIME / 2);
    let mut conversation = Tested::new(began, IDLE_TIME);
    conversation.handle_created(began, thread(), Rc::default());
    assert_eq!([run_turn(&mut conversation, began, "A", 10), run_turn(&mut conversation, later, "B", 25)], [10, 15]);
    let is_unasked = |id| {
        conversation
            .is_unasked_turn("turn/started", &serde_json::from_str(&json!({ "turnId": id }).to_string()).unwrap())
    };
    assert_eq!([is_unasked("A"), is_unasked("C")], [false, true]);
    assert_eq!(conversation.poll_timeout(), Some(later + IDLE_TIME));
}

proptest! {
    #![proptest_config(cellhost_frames::seeded())]

    #[test]
    fn no_order_of_events_loses_a_turn_or_leaks_a_subscription(
        may_rejoin: bool,
        steps in prop::collection::vec(0..9_u8, 0..60),
    ) {
        let (mut now, subscription) = (Instant::now(), Rc::new(()));
        let (mut conversation, mut begun, mut ended) = (Tested::new(now, IDLE_TIME), 0, 0);
        let mut requests = Vec::new();
        let mut collect = |conversation: &mut Tested, now| {
            conversation.end_turn(now).inspect(|&serial| assert_eq!(serial, std::mem::replace(&mut ended, serial + 1)));
            ended
        };
        for step in steps {
            match step {
                0 => conversation.handle_found(thread()),
                1 => conversation.handle_subscribed(now, subscription.clone()),
                2 => conversation.handle_unsubscribed(now),
                3 => conversation.forget_thread(now),
                4 | 5 => begun += u32::from(conversation.begin_turn(now, setup(Origin::Adopted, may_rejoin), || begun).is_some()),
                6 => send(&mut conversation, now, "turn/completed", json!({ "turn": { "status": "completed" } }), None),
                7 => {
                    let (responder, written) = Responder::detached("1");
                    send(&mut conversation, now, "item/tool/call", json!({ "callId": requests.len().to_string() }), Some(responder));
                    requests.push(written);
                }
                _ => now += Duration::from_secs(7),
            }
            prop_assert_eq!(begun - collect(&mut conversation, now), u32::from(conversation.is_busy()));
            prop_assert_eq!(Rc::strong_count(&subscription) == 1, conversation.is_at_rest() || conversation.is_rejoining());
        }
        while let Some((deadline, active)) = conversation.poll_timeout().zip(conversation.parts().active) {
            active.turn.handle_timeout(deadline);
            collect(&mut conversation, deadline);
        }
        prop_assert_eq!(collect(&mut conversation, now), begun);
        for written in requests {
            prop_assert_eq!(written.count().now_or_never(), Some(1), "every request gets one reply");
        }
    }
}
