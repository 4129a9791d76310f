use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const LIMIT: usize = 4;

/// Tables with the executions "a" and "b", of which only "a" has the tool "t".
fn tables() -> (Tables, CancellationToken) {
    let mut tables = Tables::new(LIMIT, CancellationToken::new());
    let tool = Tool::new("t", |_| async { Ok(1.into()) });
    let tools = Arc::new(HashMap::from([((String::new(), "t".into()), tool)]));
    let retired = tables.register("a".into(), tools, Some(Arc::new(|_| Box::pin(async {}))));
    tables.register("b".into(), Toolset::default(), None);
    (tables, retired)
}

fn call(id: &str) -> pb::ToolCall {
    pb::ToolCall {
        invocation_id: id.into(),
        execution_id: "a".into(),
        cell_id: "1".into(),
        name: "t".into(),
        kind: pb::ToolKind::Function.into(),
        ..Default::default()
    }
}

fn notification(id: &str) -> pb::Notification {
    pb::Notification { notification_id: id.into(), execution_id: "a".into(), cell_id: "1".into(), ..Default::default() }
}

#[test]
fn calls_that_were_not_enabled_or_do_not_fit_fail_without_running() {
    let (mut tables, _) = tables();
    let unwanted = [
        pb::ToolCall { name: "other".into(), ..call("name") },
        pb::ToolCall { namespace: "other".into(), ..call("namespace") },
        pb::ToolCall { kind: pb::ToolKind::Freeform.into(), ..call("kind") },
        pb::ToolCall { execution_id: "b".into(), cell_id: "2".into(), ..call("execution") },
    ];
    for call in unwanted {
        assert!(matches!(tables.call(&call), Ok(Verdict::Fail(_))), "{call:?}");
    }
    assert!(tables.notification(notification("n")).unwrap().is_some());
    let runs = (0..LIMIT).map(|serial| matches!(tables.call(&call(&serial.to_string())), Ok(Verdict::Run(..))));
    assert_eq!(runs.collect::<Vec<_>>(), [true, true, true, false]);
}

#[test]
fn each_breach_is_named() {
    let (mut tables, _) = tables();
    tables.started("a", "1").unwrap();
    tables.call(&call("c")).unwrap();
    tables.notification(notification("n")).unwrap();
    assert_eq!(tables.started("a", "1"), Err(Fault::StartedTwice("a".into())));
    assert_eq!(tables.closed("a", "2"), Err(Fault::CellIdChanged("a".into())));
    assert_eq!(tables.started("b", "1"), Err(Fault::ReusedId("cell", "1".into())));
    assert_eq!(tables.started("z", "9"), Err(Fault::UnknownExecution("z".into())));
    assert_eq!(tables.call(&call("c")).err(), Some(Fault::ReusedId("invocation", "c".into())));
    assert_eq!(tables.notification(notification("n")).err(), Some(Fault::ReusedId("notification", "n".into())));
    tables.closed("a", "1").unwrap();
    assert_eq!(tables.closed("a", "1"), Err(Fault::ClosedTwice("a".into())));
    tables.notification_handled("a");
    assert_eq!(tables.closed("a", "1"), Err(Fault::ClosedTwice("a".into())));
    assert_eq!(tables.started("b", "1"), Err(Fault::ReusedId("cell", "1".into())));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn events_may_come_in_any_order(
        order in Just(vec!["start", "close", "call", "cancel", "notify", "notify", "handle", "handle"]).prop_shuffle(),
    ) {
        let (mut tables, retired) = tables();
        let (mut seen, mut token, mut unhandled) = (HashSet::new(), None, 0);
        for (serial, step) in order.into_iter().chain(["handle"; 2]).enumerate() {
            match step {
                "start" => tables.started("a", "1").unwrap(),
                "close" => tables.closed("a", "1").unwrap(),
                "cancel" => tables.cancelled("c"),
                "call" => match tables.call(&call("c")).unwrap() {
                    Verdict::Run(_, given) => token = Some(given),
                    Verdict::Ignore => prop_assert!(seen.contains("cancel")),
                    Verdict::Fail(_) => prop_assert!(seen.contains("close")),
                },
                "notify" => {
                    let starts = tables.notification(notification(&serial.to_string())).unwrap().is_some();
                    prop_assert_eq!(starts, unhandled == 0 && !seen.contains("close"));
                    unhandled += usize::from(!seen.contains("close"));
                }
                _ if unhandled > 0 => {
                    unhandled -= 1;
                    prop_assert_eq!(tables.notification_handled("a").is_some(), unhandled > 0);
                }
                _ => {}
            }
            seen.insert(step);
            let withdrawn = seen.contains("cancel") || seen.contains("close");
            prop_assert!(token.as_ref().is_none_or(|token| token.is_cancelled() == withdrawn));
            prop_assert_eq!(retired.is_cancelled(), seen.contains("start") && seen.contains("close") && unhandled == 0);
        }
        prop_assert!(tables.calls.is_empty() && tables.open_cell_ids.is_empty() && tables.executions.len() == 1);
    }
}
