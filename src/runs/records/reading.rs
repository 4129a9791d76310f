//! Opens a continuation of any version. Its bytes are as untrusted as any request's.

use std::{io::Read, time::Duration};

use cellhost_catalog::ToolKind;
use cellhost_frames::{CallResult, Fact, MIB, Marks, Origin, Place};
use flate2::bufread::DeflateDecoder;
use prost::Message;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{
    CHECK_BYTES, LAST_BLOCK, MAGIC, STORED_RULES, JournalWriter, UNPACKED_LIMIT, VERSION,
    stored::{self, Record, record::Kind, settled},
    weight,
};
use crate::{
    admission::{AskedLimits, DeclaredTool, MAX_ID_BYTES, Refusal, UNPACKED_CONTINUATION_BYTES, copy_limits},
    runs::plan::Plan,
    session::{CallState, Journal, MadeCall, Pause, Release, Spent, Step},
};

pub struct Opened {
    pub plan: Plan,
    pub journal: Journal,
    pub spent: Spent,
    pub transcript: JournalWriter,
}

fn damaged(how: &str) -> Refusal {
    Refusal::BadContinuation(format!("is damaged: {how}"))
}

fn too_large() -> Refusal {
    Refusal::TooLarge { field: "continuation".into(), limit: UNPACKED_LIMIT }
}

/// `charge` is told how much memory the work is about to take, and may refuse it.
pub fn open(continuation: &[u8], charge: impl Fn(usize) -> Result<(), Refusal>) -> Result<Opened, Refusal> {
    let (version, packed) = unframe(continuation)?;
    // The records are in memory twice: as bytes, and decoded.
    let bytes = unpack(packed, |bytes| charge(2 * bytes))?;
    let (mut rest, mut count) = (&bytes[..], 0);
    let mut next_record = || {
        count += 1;
        if weight(bytes.len(), count) > UNPACKED_CONTINUATION_BYTES {
            return Err(too_large());
        }
        if count % 4096 == 0 {
            charge(bytes.len() + weight(bytes.len(), count))?;
        }
        let record = (!rest.is_empty()).then(|| Record::decode_length_delimited(&mut rest).ok()?.kind);
        record.map(|kind| kind.ok_or_else(|| damaged("a record cannot be read"))).transpose()
    };
    let Some(Kind::Start(start)) = next_record()? else { return Err(damaged("it has no start")) };
    let mut opened = begin(start)?;
    while let Some(record) = next_record()? {
        opened.add(record)?;
    }
    if version == 1 && opened.journal.calls.is_empty() {
        return Err(damaged("it has no call"));
    }
    // Version 1 did not record when a run paused. Taking its start instead can only make a held timer late.
    if !opened.journal.is_empty() {
        opened.journal.pause.get_or_insert(Pause { at: opened.journal.origin.began, was_suspended: false });
    }
    let weight = weight(bytes.len(), count - 1);
    opened.transcript = match packed.strip_suffix(&LAST_BLOCK).filter(|_| version > 1) {
        Some(chunks) => JournalWriter::reopened(chunks.into(), Vec::new(), weight, &opened.journal),
        None => JournalWriter::reopened(Vec::new(), bytes, weight, &opened.journal),
    };
    Ok(opened)
}

/// Reads the chunks that other hosts have added to a run. `None` unless they hold only entries of its journal.
///
/// Also returns their weight.
pub fn open_sequel(
    chunks: &[u8],
    earlier: &Journal,
    charge: impl Fn(usize) -> Result<(), Refusal>,
) -> Option<(Journal, usize)> {
    let bytes = unpack(&[chunks, &LAST_BLOCK].concat(), |bytes| charge(2 * bytes)).ok()?;
    let (plan, spent, transcript) = Default::default();
    let mut opened = Opened { plan, journal: Journal::new(earlier.run, earlier.origin.clone()), spent, transcript };
    let (mut rest, mut count) = (&bytes[..], 0);
    while !rest.is_empty() {
        count += 1;
        let record = Record::decode_length_delimited(&mut rest).ok()?.kind?;
        let changes_plan =
            matches!(record, Kind::Tool(_) | Kind::McpTool(_) | Kind::StoreEntry(_) | Kind::LoweredLimits(_));
        (!changes_plan && weight(bytes.len(), count) <= UNPACKED_CONTINUATION_BYTES).then_some(())?;
        opened.add(record).ok()?;
    }
    Some((opened.journal, weight(bytes.len(), count)))
}

impl Opened {
    fn add(&mut self, record: Kind) -> Result<(), Refusal> {
        let Self { plan, journal, spent, .. } = self;
        match record {
            Kind::Start(_) => return Err(damaged("it starts twice")),
            Kind::Tool(stored) => plan.tools.push(tool(stored)?),
            Kind::McpTool(stored) => plan.upstream_tools.push(tool(stored)?),
            Kind::StoreEntry(entry) => drop(plan.store.insert(entry.key, entry.json)),
            Kind::LoweredLimits(limits) => plan.limits = copy_limits!(limits => AskedLimits),
            Kind::Call(stored) => journal.calls.push(call(&stored)?),
            Kind::Release(stored::Release { call, approved, rest_of_cell, still_held }) => {
                journal.releases.push(Release { call, is_sent: !still_held, is_approved: approved, rest_of_cell });
            }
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

/// The version, and the compressed records.
fn unframe(continuation: &[u8]) -> Result<(u8, &[u8]), Refusal> {
    let Some(&[version, ref rest @ ..]) = continuation.strip_prefix(&MAGIC) else {
        return Err(Refusal::BadContinuation("is not one that cellhost made; pass the bytes on as they came".into()));
    };
    if !(1..=VERSION).contains(&version) {
        let problem = format!("has format version {version}, and this host reads only versions up to {VERSION}");
        return Err(Refusal::BadContinuation(problem));
    }
    let intact = rest.split_at_checked(CHECK_BYTES).filter(|(check, packed)| Sha256::digest(packed).starts_with(check));
    Ok((version, intact.ok_or_else(|| damaged("its checksum does not match"))?.1))
}

fn unpack(packed: &[u8], charge: impl Fn(usize) -> Result<(), Refusal>) -> Result<Vec<u8>, Refusal> {
    let (mut deflate, mut bytes) = (DeflateDecoder::new(packed), Vec::new());
    while deflate.by_ref().take(MIB as u64).read_to_end(&mut bytes).map_err(|_| damaged("it cannot be unpacked"))? > 0 {
        if bytes.len() > UNPACKED_CONTINUATION_BYTES {
            return Err(too_large());
        }
        charge(bytes.len())?;
    }
    Ok(bytes)
}

fn begin(start: stored::Start) -> Result<Opened, Refusal> {
    let stored::Start { run_id, source, max_output_tokens, skip_input_validation, can_approve, zone, locale, .. } =
        start;
    if zone.len().max(locale.len()) > MAX_ID_BYTES {
        return Err(damaged("its zone or locale is too long"));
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
        ..Plan::default()
    };
    let (spent, transcript) = Default::default();
    Ok(Opened { plan, journal: Journal::new(uuid(&run_id)?, origin), spent, transcript })
}

fn tool(tool: stored::Tool) -> Result<DeclaredTool, Refusal> {
    let stored::Tool { name, namespace, description, input_schema_json, output_schema_json, gives_mcp_results, .. } =
        tool;
    let kind = match tool.kind.try_into().map_err(|_| damaged("a tool is of an unknown kind"))? {
        stored::ToolKind::Unspecified => None,
        stored::ToolKind::Function => Some(ToolKind::Function),
        stored::ToolKind::Freeform => Some(ToolKind::Freeform),
    };
    let marks = Marks { read_only: tool.read_only, destructive: tool.destructive, idempotent: false };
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
    let fate = match call {
        stored::Call { refused: true, .. } => CallState::Refused,
        stored::Call { needs_approval: true, .. } => CallState::Asking,
        stored::Call { deferred: true, .. } => CallState::Deferred,
        _ => CallState::Sent,
    };
    Ok(MadeCall { invocation: uuid(&call.invocation_id)?, fate })
}

fn settlement(stored::Settled { call, result, error_fields }: stored::Settled) -> Result<(u64, CallResult), Refusal> {
    let result = match result.ok_or_else(|| damaged("a result is missing"))? {
        settled::Result::Json(json) => CallResult::Json(json),
        settled::Result::McpJson(json) => CallResult::McpJson(json),
        settled::Result::Error(message) if error_fields.is_empty() => CallResult::Error(message),
        settled::Result::Error(message) => CallResult::DetailedError { message, fields: error_fields },
        settled::Result::TooManyPending(_) => CallResult::TooManyPending,
    };
    Ok((call, result))
}

fn uuid(bytes: &[u8]) -> Result<Uuid, Refusal> {
    Uuid::from_slice(bytes).map_err(|_| damaged("an id is not 16 bytes"))
}
