//! Drives a turn through arbitrary orders of events, with a clock that jumps.

use std::{collections::HashSet, time::Duration};

use futures_util::{FutureExt, StreamExt};
use proptest::prelude::*;
use serde_json::{json, value::to_raw_value};

use super::*;
use crate::app_server::Responder;

const METHODS: [&str; 7] = [
    "turn/started",
    "turn/completed",
    "error",
    "item/completed",
    "item/agentMessage/delta",
    "serverRequest/resolved",
    "thread/tokenUsage/updated",
];

fn setup(origin: Origin, may_rejoin: bool) -> Setup {
    let second = Duration::from_secs(1);
    let times = Times {
        stall: 60 * second,
        interrupt_grace: 5 * second,
        approval: 20 * second,
        tool_call: 90 * second,
        rejoin: 9 * second,
        idle: second,
    };
    Setup { origin, times, may_rejoin, shows_upstream_text: false }
}

proptest! {
    #![proptest_config(cellhost_frames::seeded())]

    #[test]
    fn a_turn_ends_exactly_once_and_owes_nothing(
        origin in prop::sample::select(&[Origin::Asked, Origin::Compaction, Origin::Adopted][..]),
        may_rejoin: bool,
        steps in prop::collection::vec((0..14_usize, prop::sample::select(&["ours", "other", ""][..]), 0..4_u64), 0..40),
    ) {
        let mut now = Instant::now();
        let mut turn = Turn::new(now, setup(origin, may_rejoin), String::new(), None);
        let (mut requests, mut steers, mut rejoins) = (Vec::new(), HashSet::new(), 0);
        if origin == Origin::Asked {
            turn.handle_start_reply(now, Ok(serde_json::from_str(r#"{"id":"ours","status":"inProgress"}"#).unwrap()));
        }
        for (step, id, number) in steps {
            let params = json!({ "turnId": id, "turn": { "status": "completed" }, "callId": number.to_string(), "item": { "id": number.to_string() }, "requestId": number });
            let raw = to_raw_value(&params).unwrap();
            let params = serde_json::from_str(raw.get()).unwrap();
            match step {
                0..7 => turn.handle_notification(now, METHODS[step], params, false),
                7 | 8 => {
                    let (responder, written) = Responder::detached(&number.to_string());
                    turn.handle_request(now, ["item/tool/call", "item/fileChange/requestApproval"][step - 7], params, &raw, responder);
                    requests.push(written);
                }
                9 => turn.interrupt(now),
                10 => {
                    let steer = Uuid::new_v4();
                    steers.insert(steer);
                    turn.steer(steer, Input::new("more".into(), Vec::new()).unwrap());
                }
                11 => turn.handle_link_lost(now),
                12 => {
                    rejoins += 1;
                    turn.handle_rejoined(now);
                }
                _ => {
                    now += Duration::from_secs(number * number);
                    turn.handle_timeout(now);
                }
            }
        }
        while let Some(deadline) = turn.poll_timeout() {
            now = now.max(deadline);
            turn.handle_timeout(now);
        }

        let (mut results, mut interrupts) = (0, 0);
        while let Some(output) = turn.poll_output() {
            match output {
                Output::Event(event) => {
                    prop_assert_eq!(results, 0, "nothing follows the result");
                    results += usize::from(matches!(event, Event::Result(_)));
                }
                Output::Interrupt(id) => {
                    prop_assert!(!id.is_empty());
                    interrupts += 1;
                }
                Output::Steer { turn, .. } => prop_assert!(!turn.is_empty() && origin != Origin::Compaction),
                Output::Steered { id, .. } => prop_assert!(steers.remove(&id)),
            }
        }
        prop_assert!(results == 1 && interrupts <= 1 + rejoins && steers.is_empty());
        for written in requests {
            prop_assert_eq!(written.count().now_or_never(), Some(1), "every request gets one reply");
        }
    }
}
