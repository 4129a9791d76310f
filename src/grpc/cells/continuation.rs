//! A paused run as bytes. `docs/runs.md` describes the format, which every later release must read.

use std::time::Duration;

use miniz_oxide::{
    deflate::compress_to_vec,
    inflate::{TINFLStatus, decompress_to_vec_with_limit},
};
use prost::Message;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::{
    grpc::{
        continuation::v1::{self as stored, Record, record::Kind, settled},
        v1,
    },
    limits::{Limit, MAX_ID_BYTES, UNPACKED_CONTINUATION_BYTES},
    place,
    refusal::Refusal,
    sandbox::frame::{CallResult, Fact, Origin, Place},
    session::{ENTRY_BYTES, Journal, MadeCall, Step},
};

const MAGIC: [u8; 3] = *b"CHC";
const VERSION: u8 = 1;
const CHECK_BYTES: usize = 8;
const FASTEST: u8 = 1;
const UNPACKED_LIMIT: Limit = Limit::Bytes("unpacked continuation", UNPACKED_CONTINUATION_BYTES);

/// A run as it was asked for. Read back, it is as untrusted as a request, and is checked as one.
pub struct Plan {
    /// Its `mcp_servers` are spelled out as `mcp_tools`.
    pub request: v1::RunRequest,
    pub mcp_tools: Vec<v1::Tool>,
}

/// Records, each after its length.
#[derive(Clone, Default)]
pub struct Records {
    bytes: Vec<u8>,
    count: usize,
}

impl Records {
    /// The part that is the same at every pause.
    pub fn of(Plan { request, mcp_tools }: &Plan, Journal { run, origin, .. }: &Journal) -> Self {
        let mut records = Self::default();
        records.push(Kind::Start(stored::Start {
            run_id: run.as_bytes().into(),
            source: request.source().into(),
            limits: request.limits,
            max_output_tokens: request.max_output_tokens,
            skip_input_validation: request.skip_input_validation,
            began_unix_micros: origin.began.as_micros() as u64,
            seed: origin.seed.into(),
            zone: origin.place.zone.clone(),
            locale: origin.place.locale.clone(),
        }));
        records
            .extend(request.tools.iter().cloned().map(Kind::Tool).chain(mcp_tools.iter().cloned().map(Kind::McpTool)));
        records.extend(
            request.store.clone().into_iter().map(|(key, json)| Kind::StoreEntry(stored::StoreEntry { key, json })),
        );
        records
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn with(&self, journal: &Journal) -> Self {
        let mut records = self.clone();
        let call =
            |call: &MadeCall| stored::Call { invocation_id: call.invocation.as_bytes().into(), refused: call.refused };
        records.extend(journal.calls.iter().map(call).map(Kind::Call));
        records.extend(journal.steps.iter().cloned().map(|step| match step {
            Step::Wake { timer } => Kind::Timer(timer),
            Step::Settle { call, result } => {
                let result = match result {
                    CallResult::Json(json) => settled::Result::Json(json),
                    CallResult::McpJson(json) => settled::Result::McpJson(json),
                    CallResult::Error(message) => settled::Result::Error(message),
                    CallResult::TooManyPending => settled::Result::TooManyPending(true),
                };
                Kind::Settled(stored::Settled { call, result: Some(result) })
            }
        }));
        records.extend(journal.facts.iter().cloned().map(|fact| match fact {
            Fact::Clock(readings) => Kind::Clock(readings),
            Fact::Lookup(answer) => Kind::Lookup(answer),
        }));
        records
    }

    /// The continuation, or the limit that it would pass.
    pub fn seal(self, most_bytes: usize) -> Result<Vec<u8>, Limit> {
        if weight(self.bytes.len(), self.count) > UNPACKED_CONTINUATION_BYTES {
            return Err(UNPACKED_LIMIT);
        }
        let packed = compress_to_vec(&self.bytes, FASTEST);
        let sealed = [&MAGIC[..], &[VERSION], &Sha256::digest(&packed)[..CHECK_BYTES], &packed].concat();
        if sealed.len() <= most_bytes { Ok(sealed) } else { Err(Limit::Bytes("continuation", most_bytes)) }
    }

    fn extend(&mut self, kinds: impl Iterator<Item = Kind>) {
        kinds.for_each(|kind| self.push(kind));
    }

    fn push(&mut self, kind: Kind) {
        // A vector has room for any message.
        _ = Record { kind: Some(kind) }.encode_length_delimited(&mut self.bytes);
        self.count += 1;
    }
}

/// Counting each record keeps a flood of empty ones from taking far more memory than bytes.
fn weight(bytes: usize, records: usize) -> usize {
    bytes + records * ENTRY_BYTES
}

fn damaged(how: &str) -> Refusal {
    Refusal::BadContinuation(format!("is damaged: {how}"))
}

fn too_large(limit: Limit) -> Refusal {
    Refusal::TooLarge { field: "continuation".into(), limit }
}

pub fn open(continuation: &[u8]) -> Result<(Plan, Journal), Refusal> {
    let bytes = unpack(continuation)?;
    let (mut rest, mut count) = (&bytes[..], 0);
    let mut records = std::iter::from_fn(|| {
        count += 1;
        (!rest.is_empty()).then(|| match Record::decode_length_delimited(&mut rest) {
            _ if weight(bytes.len(), count) > UNPACKED_CONTINUATION_BYTES => Err(too_large(UNPACKED_LIMIT)),
            record => record.ok().and_then(|record| record.kind).ok_or_else(|| damaged("a record cannot be read")),
        })
    });
    let Some(Kind::Start(start)) = records.next().transpose()? else { return Err(damaged("it has no start")) };
    let (mut plan, mut journal) = begin(start)?;
    for record in records {
        match record? {
            Kind::Start(_) => return Err(damaged("it starts twice")),
            Kind::Tool(tool) => plan.request.tools.push(tool),
            Kind::McpTool(tool) => plan.mcp_tools.push(tool),
            Kind::StoreEntry(entry) => drop(plan.request.store.insert(entry.key, entry.json)),
            Kind::Call(call) => {
                journal.calls.push(MadeCall { invocation: uuid(&call.invocation_id)?, refused: call.refused })
            }
            Kind::Timer(timer) => journal.steps.push(Step::Wake { timer }),
            Kind::Clock(readings) => journal.facts.push(Fact::Clock(readings)),
            Kind::Lookup(answer) => journal.facts.push(Fact::Lookup(answer)),
            Kind::Settled(stored::Settled { call, result }) => {
                let result = match result.ok_or_else(|| damaged("a result is missing"))? {
                    settled::Result::Json(json) => CallResult::Json(json),
                    settled::Result::McpJson(json) => CallResult::McpJson(json),
                    settled::Result::Error(message) => CallResult::Error(message),
                    settled::Result::TooManyPending(_) => CallResult::TooManyPending,
                };
                journal.steps.push(Step::Settle { call, result });
            }
        }
    }
    if journal.calls.is_empty() { Err(damaged("it has no call")) } else { Ok((plan, journal)) }
}

fn unpack(continuation: &[u8]) -> Result<Vec<u8>, Refusal> {
    let Some([version, rest @ ..]) = continuation.strip_prefix(&MAGIC) else {
        return Err(Refusal::BadContinuation("is not one that cellhost made; pass the bytes on as they came".into()));
    };
    if *version != VERSION {
        return Err(Refusal::BadContinuation(format!(
            "has format version {version}, and this host reads only {VERSION}"
        )));
    }
    let intact = rest.split_at_checked(CHECK_BYTES).filter(|(check, packed)| Sha256::digest(packed).starts_with(check));
    let (_, packed) = intact.ok_or_else(|| damaged("its checksum does not match"))?;
    decompress_to_vec_with_limit(packed, UNPACKED_CONTINUATION_BYTES).map_err(|error| match error.status {
        TINFLStatus::HasMoreOutput => too_large(UNPACKED_LIMIT),
        _ => damaged("it cannot be unpacked"),
    })
}

fn begin(start: stored::Start) -> Result<(Plan, Journal), Refusal> {
    let stored::Start {
        run_id,
        source,
        limits,
        max_output_tokens,
        skip_input_validation,
        began_unix_micros,
        seed,
        zone,
        locale,
    } = start;
    if zone.len().max(locale.len()) > MAX_ID_BYTES {
        return Err(damaged("its zone or locale is too long"));
    }
    if !zone.is_empty() && place::zone_named(&zone).is_none() {
        return Err(Refusal::BadContinuation(format!(
            "began in the time zone {zone:?}, which this host does not know"
        )));
    }
    let seed = seed.try_into().map_err(|_| damaged("its seed is not 32 bytes"))?;
    let origin = Origin { began: Duration::from_micros(began_unix_micros), seed, place: Place { zone, locale } };
    let request =
        v1::RunRequest { source: Some(source), limits, max_output_tokens, skip_input_validation, ..Default::default() };
    Ok((Plan { request, mcp_tools: Vec::new() }, Journal::new(uuid(&run_id)?, origin)))
}

fn uuid(bytes: &[u8]) -> Result<Uuid, Refusal> {
    Uuid::from_slice(bytes).map_err(|_| damaged("an id is not 16 bytes"))
}
