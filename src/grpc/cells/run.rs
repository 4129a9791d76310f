//! `Run` and `Resume`: one cell without a session, from its start or a pause to the next pause or its end.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use prost::Message;
use tonic::{Code, Status};
use uuid::Uuid;

use super::{
    continuation::{self, Plan, Records},
    decode, encode, off_the_runtime,
};
use crate::{
    caller::Caller,
    clock,
    grpc::{status, v1},
    limits::{CONTINUATION_BYTES, ENVELOPE_BYTES, Limit, SessionLimits, UNPACKED_CONTINUATION_BYTES},
    place,
    refusal::Refusal,
    sandbox::frame::{CallResult, Failure, FailureKind, Origin, Place},
    session::{
        CellId, Driver, Event, Execute, Host, Journal, Key, Outcome, Resume, Settings, Shelf, State, Store, TokenBudget,
    },
    telemetry::{self, Parent},
    tools::{
        Catalog,
        mcp::{Offer, Toolbox},
    },
};

/// The most that a call takes in a response, besides its input.
const CALL_BYTES: usize = 768;
/// Packing less than this takes about a millisecond.
const SMALL_BYTES: usize = 64 << 10;

pub struct Runs {
    host: Arc<Host>,
    shelf: Shelf<Run>,
}

struct Run {
    driver: Driver<()>,
    cell: CellId,
    budget: TokenBudget,
    /// The start of every continuation. Empty if the run has no tool to pause for.
    records: Records,
}

/// What both methods answer.
pub struct Reply {
    pub outcome: v1::Outcome,
    pub store: BTreeMap<String, String>,
    pub continuation: Vec<u8>,
    pub mcp_calls: Vec<v1::ToolCall>,
}

impl Runs {
    pub fn new(host: Arc<Host>) -> Self {
        Self { shelf: Shelf::new(&host), host }
    }

    pub async fn run(&self, (caller, parent): (Caller, Parent), request: v1::RunRequest) -> Result<Reply, Status> {
        self.host.admit_work(&caller)?;
        let (toolbox, _) = self.host.mcp.connect(&caller, &request.mcp_servers).await?;
        let mcp_tools =
            Offer::new(Arc::default(), toolbox.as_ref()).catalog(&caller)?.definitions().map(encode::tool).collect();
        let journal = (!request.tools.is_empty()).then(new_journal).transpose()?;
        let run = self.start(caller, Some(parent), Plan { request, mcp_tools }, toolbox, journal)?;
        self.go_on(run).await
    }

    pub async fn resume(
        &self,
        (caller, parent): (Caller, Parent),
        request: v1::ResumeRequest,
    ) -> Result<Reply, Status> {
        let v1::ResumeRequest { continuation, results, max_output_tokens } = request;
        let time = clock::since_1970();
        if continuation.is_empty() {
            return Err(Refusal::invalid("continuation", "is required").into());
        }
        if continuation.len() > CONTINUATION_BYTES {
            let limit = Limit::Bytes("continuation", CONTINUATION_BYTES);
            return Err(Refusal::TooLarge { field: "continuation".into(), limit }.into());
        }
        let results = results.into_iter().enumerate().map(|(index, result)| {
            decode::tool_result(result).map_err(|refusal| refusal.within(format_args!("results[{index}]")))
        });
        let results = results.collect::<Result<Vec<_>, _>>()?;

        self.host.admit_work(&caller)?;
        let kept = self.shelf.take(Key::new(&caller, &continuation)).filter(|run| run.driver.is_undisturbed());
        telemetry::count_resume(kept.is_some());
        let mut run = match kept {
            Some(run) => {
                if let Some(journal) = run.driver.session.journal(run.cell) {
                    check_known(&results, journal)?;
                }
                run
            }
            None => self.replay(&caller, continuation, &results).await?,
        };
        let budget = max_output_tokens.map_or(run.budget, Into::into);
        let resume = Resume { results, time, budget, slot: self.host.admit_cell(&caller)?, parent };
        run.driver.session.resume(Instant::now(), run.cell, resume);
        self.go_on(run).await
    }

    /// Brings a run back to the pause at which its continuation was made.
    async fn replay(
        &self,
        caller: &Caller,
        continuation: Vec<u8>,
        results: &[(Uuid, CallResult)],
    ) -> Result<Run, Status> {
        // However short it is, it may unpack to much.
        let (plan, journal) = off_the_runtime(move || continuation::open(&continuation)).await??;
        check_known(results, &journal)?;
        let servers: BTreeSet<_> = plan.mcp_tools.iter().map(|tool| &*tool.namespace).collect();
        let toolbox = (!servers.is_empty())
            .then(|| self.host.mcp.granted(caller, |name| servers.contains(name).then_some(false)))
            .transpose()?;
        let mut run = self.start(caller.clone(), None, plan, toolbox, Some(journal))?;
        let failure = match run.driver.next_outcome(drop).await.state {
            State::Pending(_) => return Ok(run),
            State::Finished { result: Err(failure), .. } if !failure.is_the_scripts_own() => failure,
            _ => Failure::new(FailureKind::Diverged, "the script did not repeat itself: it ended"),
        };
        let (code, reason) = match failure.kind {
            FailureKind::Diverged => (Code::FailedPrecondition, "REPLAY_DIVERGED"),
            FailureKind::Unavailable => (Code::ResourceExhausted, "NO_PROCESS"),
            _ => (Code::Aborted, "REPLAY_FAILED"),
        };
        Err(status(code, reason, format!("the run could not be replayed, and nothing was called: {}", failure.message)))
    }

    fn start(
        &self,
        caller: Caller,
        parent: Option<Parent>,
        mut plan: Plan,
        toolbox: Option<Toolbox>,
        journal: Option<Journal>,
    ) -> Result<Run, Refusal> {
        let now = Instant::now();
        let limits = decode::limits(plan.request.limits, &self.host.limits)?;
        // A more generous host must refuse what this one did.
        plan.request.limits = Some(encode::limits(&limits));
        let records = journal.as_ref().map(|journal| Records::of(&plan, journal)).unwrap_or_default();
        let (Plan { request, mcp_tools }, limits) =
            (plan, fit_one_message(limits, journal.is_some(), toolbox.is_some()));
        let execute = Execute {
            execution_id: journal.as_ref().map_or_else(decode::new_execution_id, |journal| journal.run.to_string()),
            tool_call_id: String::new(),
            source: decode::source(request.source)?,
            catalog: catalog(request.tools, mcp_tools)?.shared(&caller),
            slot: self.host.admit_cell(&caller)?,
            parent,
            journal: journal.map(Box::new),
        };
        let settings = Settings { checks_inputs: !request.skip_input_validation, ..Settings::new(limits) };
        let store = Store::import(request.store, limits.store_bytes)?;
        let mut driver = Driver::new(self.host.clone(), caller, settings, store).with_toolbox(toolbox);
        let (cell, budget) = (driver.session.execute(now, execute)?.cell, decode::budget(request.max_output_tokens));
        driver.session.drain(now, Some(budget));
        Ok(Run { driver, cell, budget, records })
    }

    async fn go_on(&self, mut run: Run) -> Result<Reply, Status> {
        let limits = run.driver.session.settings().limits;
        let (mut mcp_calls, mut room) = (Vec::new(), mcp_calls_bytes(&limits));
        let note = |event| {
            let Event::Call(mut call) = event else { return };
            call.input.take_if(|input| input.len() > room / 2);
            if call.tool.is_mcp && room >= 2 * CALL_BYTES {
                room -= mcp_calls.push_mut(encode::call(&call)).encoded_len() + 8;
            }
        };
        let mut outcome = run.driver.next_outcome(note).await;
        let continuation = match &outcome.state {
            State::Finished { result: Err(Failure { kind: FailureKind::Unavailable, message }), .. } => {
                return Err(status(Code::ResourceExhausted, "NO_PROCESS", message));
            }
            State::Pending(_) => seal(&mut run, &mut outcome).await?,
            _ => Vec::new(),
        };
        let outcome = encode::outcome(run.cell.to_string(), *outcome, &limits);
        let session = &run.driver.session;
        let mut store = BTreeMap::new();
        match session.meter(run.cell).filter(|_| !continuation.is_empty()).cloned() {
            Some(meter) => {
                // The tools and the store are held once as records and once for use.
                let (key, bytes) = (Key::new(session.caller(), &continuation), 2 * run.records.len());
                self.shelf.keep(key, run, meter, bytes);
            }
            None => store.extend(session.store().export()),
        }
        Ok(Reply { outcome, store, continuation, mcp_calls })
    }
}

/// The continuation of a paused run. If that would be too large there is none, and the run has failed.
async fn seal(run: &mut Run, outcome: &mut Outcome) -> Result<Vec<u8>, Status> {
    let most_bytes = continuation_bytes(&run.driver.session.settings().limits);
    let sealed = match run.driver.session.journal(run.cell).map(|journal| run.records.with(journal)) {
        Some(records) if records.len() < SMALL_BYTES => records.seal(most_bytes),
        Some(records) => off_the_runtime(move || records.seal(most_bytes)).await?,
        None => Err(Limit::Bytes("unpacked continuation", UNPACKED_CONTINUATION_BYTES)),
    };
    Ok(sealed.unwrap_or_else(|limit| {
        telemetry::count_limit(limit);
        let message = format!("the run cannot pause: its source, tools, store and results so far pass {limit}");
        outcome.state =
            State::Finished { result: Err(Failure::new(FailureKind::Continuation, message)), held: Duration::ZERO };
        Vec::new()
    }))
}

fn new_journal() -> Result<Journal, Status> {
    static HERE: LazyLock<Place> = LazyLock::new(place::here);
    let mut seed = [0; 32];
    rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())
        .map_err(|error| Status::internal(error.to_string()))?;
    let began = Duration::from_micros(clock::since_1970().as_micros() as u64);
    Ok(Journal::new(Uuid::new_v4(), Origin { began, seed, place: HERE.clone() }))
}

/// Being listed grants nothing: the toolbox checks each MCP call against the caller's rights.
fn catalog(tools: Vec<v1::Tool>, mcp_tools: Vec<v1::Tool>) -> Result<Catalog, Refusal> {
    let marked = tools.into_iter().map(|tool| (tool, false)).chain(mcp_tools.into_iter().map(|tool| (tool, true)));
    Catalog::build("tools", marked.collect(), |(tool, is_mcp)| decode::definition(tool, is_mcp))?.without_collisions()
}

/// A late or repeated answer is ignored, as in a session.
fn check_known(results: &[(Uuid, CallResult)], journal: &Journal) -> Result<(), Refusal> {
    let known = journal.invocations();
    results.iter().position(|(id, _)| !known.contains(id)).map_or(Ok(()), |index| Err(Refusal::UnknownCall(index)))
}

fn continuation_bytes(limits: &SessionLimits) -> usize {
    CONTINUATION_BYTES.min(limits.message_bytes / 4)
}

fn mcp_calls_bytes(limits: &SessionLimits) -> usize {
    limits.message_bytes / 16
}

/// The output shares its message with the store or, at a pause, with the open calls and the continuation.
fn fit_one_message(mut limits: SessionLimits, can_pause: bool, has_mcp: bool) -> SessionLimits {
    let (message, mut besides_output) = (limits.message_bytes, limits.store_bytes);
    if can_pause {
        limits.pending_bytes = limits.pending_bytes.min(message / 8);
        limits.pending_calls = limits.pending_calls.min(message / 16 / CALL_BYTES);
        besides_output = besides_output.max(continuation_bytes(&limits) + message / 8 + message / 16);
    }
    besides_output += if has_mcp { mcp_calls_bytes(&limits) } else { 0 };
    limits.output_bytes = limits.output_bytes.min(message.saturating_sub(besides_output + ENVELOPE_BYTES));
    limits
}
