//! Reads the records of any version. Those of an imported continuation are as untrusted as any request.

use std::{io::Read, time::Duration};

use cellhost_catalog::ToolKind;
use cellhost_frames::{CallError, CallResult, Delivery, Fact, Limit, MIB, Marks, Origin, Place};
use flate2::bufread::DeflateDecoder;
use prost::Message;
use uuid::Uuid;

use super::{
    STORED_DELIVERIES, STORED_RULES,
    stored::{self, Record, record::Kind, settled},
    weight,
};
use crate::{
    admission::{AskedLimits, DeclaredTool, MAX_ID_BYTES, Refusal, copy_limits},
    calls::CallState,
    runs::plan::Plan,
    session::{Journal, Load, MadeCall, Pause, Release, Spent, Step},
};

pub struct Opened {
    pub plan: Plan,
    pub journal: Journal,
    pub spent: Spent,
    /// What the records count for against their limit.
    pub weight: usize,
}

/// Is told how much memory the work is about to take, and may refuse it.
type Charger<'a> = &'a dyn Fn(usize) -> Result<(), Refusal>;

fn damaged(how: &str) -> Refusal {
    Refusal::BadContinuation(format!("is damaged: {how}"))
}

/// `packed` is a whole DEFLATE stream. `limit` has the value `most_bytes`.
pub fn open(packed: &[u8], (limit, most_bytes): (Limit, usize), charge: Charger<'_>) -> Result<Opened, Refusal> {
    let too_large = || Refusal::TooLarge { field: "continuation".into(), limit };
    let mut opened = None;
    let weight = for_each_record(packed, most_bytes, charge, |record| match (&mut opened, record) {
        (None, Kind::Start(start)) => begin(start).map(|begun| opened = Some(begun)),
        (None, _) => Err(damaged("it has no start")),
        (Some(opened), record) => opened.add(record),
    });
    let weight = weight?.ok_or_else(too_large)?;
    let mut opened = opened.ok_or_else(|| damaged("it has no start"))?;
    // Version 1 did not record when a run paused. Taking its start instead can only make a held timer late.
    if !opened.journal.is_empty() {
        opened.journal.pause.get_or_insert(Pause { at: opened.journal.origin.began, was_suspended: false });
    }
    Ok(Opened { weight, ..opened })
}

/// Reads the records that other hosts have added to a run. `None` unless they are all entries of its journal.
pub fn open_sequel(packed: &[u8], earlier: &Journal, most_bytes: usize, charge: Charger<'_>) -> Option<Opened> {
    let (plan, spent, weight) = Default::default();
    let mut opened = Opened { plan, journal: Journal::new(earlier.run, earlier.origin.clone()), spent, weight };
    let weight = for_each_record(packed, most_bytes, charge, |record| match record {
        Kind::Tool(_) | Kind::McpTool(_) | Kind::StoreEntry(_) | Kind::Module(_) | Kind::LoweredLimits(_) => {
            Err(damaged("its plan changes"))
        }
        record => opened.add(record),
    });
    Some(Opened { weight: weight.ok()??, ..opened })
}

/// Returns the records' weight, or `None` if that passes `most_bytes`.
fn for_each_record(
    packed: &[u8],
    most_bytes: usize,
    charge: Charger<'_>,
    mut take: impl FnMut(Kind) -> Result<(), Refusal>,
) -> Result<Option<usize>, Refusal> {
    let (mut deflate, mut bytes) = (DeflateDecoder::new(packed), Vec::new());
    while deflate.by_ref().take(MIB as u64).read_to_end(&mut bytes).map_err(|_| damaged("it cannot be unpacked"))? > 0 {
        if bytes.len() > most_bytes {
            return Ok(None);
        }
        // The records are in memory twice: as bytes, and decoded.
        charge(2 * bytes.len())?;
    }
    let (mut rest, mut count) = (&bytes[..], 0);
    while !rest.is_empty() {
        count += 1;
        if weight(bytes.len(), count) > most_bytes {
            return Ok(None);
        }
        if count % 4096 == 0 {
            charge(bytes.len() + weight(bytes.len(), count))?;
        }
        let record = Record::decode_length_delimited(&mut rest).ok().and_then(|record| record.kind);
        take(record.ok_or_else(|| damaged("a record cannot be read"))?)?;
    }
    Ok(Some(weight(bytes.len(), count)))
}

impl Opened {
    fn add(&mut self, record: Kind) -> Result<(), Refusal> {
        let Self { plan, journal, spent, .. } = self;
        match record {
            Kind::Start(_) => return Err(damaged("it starts twice")),
            Kind::Tool(stored) => plan.tools.push(tool(stored)?),
            Kind::McpTool(stored) => plan.upstream_tools.push(tool(stored)?),
            Kind::StoreEntry(entry) => drop(plan.store.insert(entry.key, entry.json)),
            Kind::Module(module) => drop(plan.modules.insert(module.name, module.source)),
            Kind::FinishedCalls(json) => journal.finished_calls = Some(json.into()),
            Kind::LoweredLimits(limits) => plan.limits = copy_limits!(limits => AskedLimits),
            Kind::Call(stored) => journal.calls.push(call(&stored)?),
            Kind::Release(stored::Release { call, approved, rest_of_cell, still_held, needs_approval }) => {
                let state = match (still_held, needs_approval) {
                    (false, _) => CallState::Sent,
                    (true, false) => CallState::Deferred,
                    (true, true) => CallState::Asking,
                };
                journal.releases.push(Release { call, state, is_approved: approved, rest_of_cell });
            }
            Kind::Load(load) => journal.loads.push(Load { key: load.key.into(), json: load.json.map(Into::into) }),
            Kind::Settled(stored) => {
                let (call, result) = settlement(stored)?;
                journal.steps.push(Step::Settle { call, result });
            }
            Kind::SavedResult(stored) => journal.saved_results.push(settlement(stored)?),
            Kind::Timer(timer) => journal.steps.push(Step::Wake { timer }),
            Kind::HeldMicros(micros) => journal.steps.push(Step::Hold { time: Duration::from_micros(micros) }),
            Kind::Clock(readings) => journal.facts.push(Fact::Clock(readings)),
            Kind::Lookup(answer) => journal.facts.push(Fact::Lookup(answer)),
            Kind::Pause(stored::Pause { unix_micros, output_bytes, withheld_bytes, suspended }) => {
                journal.pause = Some(Pause { at: Duration::from_micros(unix_micros), was_suspended: suspended });
                *spent = Spent { bytes: output_bytes, withheld_bytes };
            }
        }
        Ok(())
    }
}

fn begin(start: stored::Start) -> Result<Opened, Refusal> {
    let stored::Start { run_id, source, max_output_tokens, skip_input_validation, can_approve, zone, locale, .. } =
        start;
    if zone.len().max(locale.len()).max(start.session_id.len()) > MAX_ID_BYTES {
        return Err(damaged("its zone, locale or session is too long"));
    }
    let seed = start.seed.try_into().map_err(|_| damaged("its seed is not 32 bytes"))?;
    let origin = Origin { began: Duration::from_micros(start.began_unix_micros), seed, place: Place { zone, locale } };
    let Some(&(_, rules)) = STORED_RULES.iter().find(|(number, _)| *number == start.rules) else {
        return Err(Refusal::BadContinuation("has the rules of a later release, which this host does not know".into()));
    };
    let plan = Plan {
        source,
        rules,
        limits: copy_limits!(start.limits.unwrap_or_default() => AskedLimits),
        max_output_tokens,
        skip_input_validation,
        can_approve,
        session_id: start.session_id,
        ..Plan::default()
    };
    Ok(Opened { plan, journal: Journal::new(uuid(&run_id)?, origin), spent: Spent::default(), weight: 0 })
}

fn tool(tool: stored::Tool) -> Result<DeclaredTool, Refusal> {
    let stored::Tool { name, namespace, description, input_schema_json, output_schema_json, gives_mcp_results, .. } =
        tool;
    let kind = match tool.kind.try_into().map_err(|_| damaged("a tool is of an unknown kind"))? {
        stored::ToolKind::Unspecified => None,
        stored::ToolKind::Function => Some(ToolKind::Function),
        stored::ToolKind::Freeform => Some(ToolKind::Freeform),
    };
    let marks = Marks { read_only: tool.read_only, destructive: tool.destructive, idempotent: false, ask: tool.ask };
    Ok(DeclaredTool {
        script_name: tool.script_name,
        is_operation: tool.is_operation,
        name,
        namespace,
        description,
        kind,
        input_schema_json,
        output_schema_json,
        gives_mcp_results,
        marks,
    })
}

fn call(call: &stored::Call) -> Result<MadeCall, Refusal> {
    let state = match call {
        stored::Call { refused: true, .. } => CallState::Refused,
        stored::Call { needs_approval: true, .. } => CallState::Asking,
        stored::Call { deferred: true, .. } => CallState::Deferred,
        _ => CallState::Sent,
    };
    Ok(MadeCall { invocation: uuid(&call.invocation_id)?, state, reused: call.reused.map(|place| place as usize) })
}

fn settlement(mut stored: stored::Settled) -> Result<(u64, CallResult), Refusal> {
    let result = match stored.result.take().ok_or_else(|| damaged("a result is missing"))? {
        settled::Result::Json(json) if stored.http_head.is_empty() => CallResult::Json(json),
        settled::Result::Json(json) => {
            let head = serde_json::from_str(&stored.http_head).map_err(|_| damaged("an answer's head is not sound"))?;
            CallResult::Http(json, head)
        }
        settled::Result::McpJson(json) => CallResult::McpJson(json),
        settled::Result::TooManyPending(_) => CallError::too_many_pending().into(),
        settled::Result::Error(message) => {
            let recorded = STORED_DELIVERIES.into_iter().find(|(known, _)| *known == stored.delivery());
            let delivery = recorded.map_or_else(|| delivery_before_version_3(&message), |(_, delivery)| delivery);
            let fields = Some(stored.error_fields).filter(|fields| !fields.is_empty());
            CallError { message, fields, delivery }.into()
        }
    };
    Ok((stored.call, result))
}

/// Those versions recorded nothing but these words.
fn delivery_before_version_3(message: &str) -> Delivery {
    let starts_with_any = |starts: [&str; 2]| starts.iter().any(|start| message.starts_with(start));
    if starts_with_any(["the tool was not called: ", "the tool was not called, because the approval"]) {
        Delivery::NotSent
    } else if starts_with_any(["the outcome is unknown", "the call was cancelled"])
        || message.ends_with("may have had its effect")
    {
        Delivery::Unknown
    } else {
        Delivery::Failed
    }
}

fn uuid(bytes: &[u8]) -> Result<Uuid, Refusal> {
    Uuid::from_slice(bytes).map_err(|_| damaged("an id is not 16 bytes"))
}
