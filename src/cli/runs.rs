//! `cellhost runs` and `cellhost approve`.

use std::{collections::BTreeSet, process::ExitCode};

use anyhow::{Context, bail};
use cellhost::client::{CallersRun, Client, PendingCall, Resume, RunState, RunSummary, State};
use cellhost_frames::text::visible;

use super::{remote::Remote, table};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Wanted {
    Running,
    Pending,
    Completed,
    Failed,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// List only the runs in this state
    #[arg(long)]
    state: Option<Wanted>,
    /// List the runs of all callers, without their data. It needs the admin token
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Args)]
pub struct ApproveArgs {
    /// The run, as `cellhost runs` shows it
    run_id: String,
    /// The call, as `cellhost runs` shows it. You may leave it out if only one call needs an approval
    call: Option<String>,
    /// Decline the call instead, and give the script this reason
    #[arg(long, value_name = "REASON", num_args = 0..=1, require_equals = true, default_missing_value = "")]
    decline: Option<String>,
    /// Also approve the script's later calls to the same tool
    #[arg(long, conflicts_with = "decline")]
    rest_of_cell: bool,
    #[command(flatten)]
    remote: Remote,
}

pub async fn list(args: ListArgs) -> anyhow::Result<ExitCode> {
    let state = args.state.map(|wanted| match wanted {
        Wanted::Running => RunState::Running,
        Wanted::Pending => RunState::Pending,
        Wanted::Completed => RunState::Completed,
        Wanted::Failed => RunState::Failed,
    });
    let (client, mut rows, mut token) = (args.remote.connect().await?, Vec::new(), None);
    if args.all {
        return list_all(&client, state).await;
    }
    loop {
        let page = client.list_runs(state, token.as_deref()).await?;
        for run in page.runs {
            let [state, updated] = state_and_time(&run);
            let row = |[call, needs, what]: [String; 3]| {
                [run.run_id.clone(), state.clone(), updated.clone(), call, needs, what]
            };
            // A summary may leave out calls and inputs, and whoever approves must see them whole.
            let is_partial =
                run.pending_calls.len() >= 100 || run.pending_calls.iter().any(|call| call.input_json.is_none());
            let calls = if is_partial { open_calls(&client, &run.run_id).await? } else { run.pending_calls.clone() };
            rows.extend(calls.is_empty().then(|| row(Default::default())));
            rows.extend(
                calls.iter().map(|call| row([call.invocation_id.clone(), need_of(call).into(), describe(call)])),
            );
        }
        token = page.next_page_token;
        if token.is_none() {
            table::print(["RUN", "STATE", "UPDATED", "CALL", "NEEDS", "TOOL AND INPUT"], rows)?;
            return Ok(ExitCode::SUCCESS);
        }
    }
}

async fn list_all(client: &Client, state: Option<RunState>) -> anyhow::Result<ExitCode> {
    let (mut rows, mut token) = (Vec::new(), None);
    loop {
        let page;
        (page, token) = client.list_all_runs(state, token.as_deref()).await?;
        rows.extend(page.into_iter().map(|CallersRun { id, caller, run, .. }| {
            let [state, updated] = state_and_time(&run);
            let needs: BTreeSet<_> = run.pending_calls.iter().map(need_of).collect();
            [id, caller, run.run_id, state, updated, Vec::from_iter(needs).join(", ")]
        }));
        if token.is_none() {
            table::print(["ID", "CALLER", "RUN", "STATE", "UPDATED", "NEEDS"], rows)?;
            return Ok(ExitCode::SUCCESS);
        }
    }
}

fn state_and_time(run: &RunSummary) -> [String; 2] {
    [format!("{:?}", run.state).to_lowercase(), humantime::format_rfc3339_seconds(run.updated).to_string()]
}

pub async fn approve(args: ApproveArgs) -> anyhow::Result<ExitCode> {
    let client = args.remote.connect().await?;
    let mut asking = match client.get_run(&args.run_id).await?.outcome.state {
        State::Pending(calls) => calls,
        State::Completed => bail!("the run has completed, so no call needs an approval"),
        State::Failed(error) => bail!("the run has failed, so no call needs an approval: {}", visible(&error.message)),
        _ => Vec::new(),
    };
    asking.retain(|call| call.needs_approval && args.call.as_ref().is_none_or(|wanted| *wanted == call.invocation_id));
    let has_stray_reason = args.call.is_some() && args.decline.as_deref() == Some("");
    let hint = if has_stray_reason { "; to give a reason, write --decline=REASON" } else { "" };
    let call = asking.pop().with_context(|| format!("the run has no such call that needs an approval{hint}"))?;
    if !asking.is_empty() {
        bail!("{} calls need an approval; name one, as `cellhost runs` shows it", asking.len() + 1);
    }
    let (resume, id) = (Resume::of_run(&args.run_id).hold_calls_without_credentials(), &call.invocation_id);
    let (resume, verb) = match args.decline {
        Some(reason) => (resume.error(id, reason), "declined"),
        None if args.rest_of_cell => (resume.approve_rest_of_cell(id), "approved"),
        None => (resume.approve(id), "approved"),
    };
    let progress = client.resume(resume).await?;
    if !progress.ignored_results.is_empty() {
        bail!("another answer to this call came first, and stands; yours had no effect");
    }
    let outcome = progress.outcome;
    let has_failed = matches!(outcome.state, State::Failed(_));
    eprintln!("{verb} {}", visible(&describe(&call)));
    outcome.text().lines().for_each(|line| println!("{}", visible(line)));
    match outcome.state {
        State::Pending(calls) if calls.is_empty() => eprintln!("the run now waits for a timer"),
        State::Pending(calls) => {
            for call in calls {
                eprintln!(
                    "the run now needs {} for {}, as call {}",
                    need_of(&call),
                    visible(&describe(&call)),
                    call.invocation_id
                );
            }
        }
        State::Failed(error) => error.message.lines().for_each(|line| eprintln!("the run failed: {}", visible(line))),
        _ => eprintln!("the run has completed"),
    }
    Ok(ExitCode::from(u8::from(has_failed)))
}

async fn open_calls(client: &Client, run_id: &str) -> anyhow::Result<Vec<PendingCall>> {
    Ok(if let State::Pending(calls) = client.get_run(run_id).await?.outcome.state { calls } else { Vec::new() })
}

fn need_of(call: &PendingCall) -> &'static str {
    match (call.needs_approval, call.answered_by_host) {
        (true, _) => "approval",
        (false, true) => "credentials",
        (false, false) => "result",
    }
}

fn describe(PendingCall { namespace, name, input_json, undeclared_keys, .. }: &PendingCall) -> String {
    format!(
        "{namespace}{}{name} {}{}",
        if namespace.is_empty() { "" } else { "/" },
        input_json.as_deref().unwrap_or("{}"),
        crate::calls::warning_of(undeclared_keys)
    )
}
