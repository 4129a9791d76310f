//! A line from Codex is refused, or is a message whose id can be put into a reply.

#![no_main]

#[path = "../src/app_server/message.rs"]
mod message;

use message::{Message, parse, thread_of};

libfuzzer_sys::fuzz_target!(|line: &str| {
    match parse(line) {
        Ok(Some(Message::Request { id, params, .. })) => {
            params.and_then(thread_of);
            let reply = format!(r#"{{"id":{id},"result":null}}"#);
            assert!(
                matches!(parse(&reply), Ok(Some(Message::Reply { id: same, result: Ok(_) })) if same.get() == id.get())
            );
        }
        Ok(Some(Message::Notification { params, .. })) => drop(params.and_then(thread_of)),
        Ok(Some(Message::Reply { .. }) | None) | Err(_) => {}
    }
});
