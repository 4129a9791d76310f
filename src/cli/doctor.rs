//! `cellhost doctor`.

use std::process::ExitCode;

use bytesize::ByteSize;
use cellhost_catalog::Definition;
use cellhost_frames::text::visible;
use rustix::process::{Resource, getrlimit};

use crate::{
    admission::Caller,
    app_server::release,
    calls::{CallPolicy, Effect, Rules},
    host::Host,
    ledger::{Ledger, import::Seals},
    server::{Address, AppServer, Config},
    upstreams::{
        Credentials, ToolFilter,
        config::{Grant, Guard, UpstreamsConfig},
    },
};

/// Fails if `serve` would not start with these settings, or would start and be unable to do its work.
pub async fn main((address, config): (Address, Config)) -> anyhow::Result<ExitCode> {
    let mut access_problems = config.access.inspect(&address).unwrap_or_else(|error| vec![format!("{error:#}")]);
    if let Some(jwt) = &config.access.jwt {
        access_problems.extend(jwt.fetch_keys().await.err().map(|error| format!("{error:#}")));
    }
    let exposure = config.gateway.as_ref().and_then(|gateway| config.access.check_guarded(gateway.address).err());
    access_problems.extend(exposure.map(|error| error.to_string()));
    config.access.warn_of_odd_quotas(config.limits.memory_bytes);
    // The trial host lists every tool. The real grants and rules are applied to its lists afterwards.
    let (mut granted, rules) = (config.mcp, config.policy.rules);
    let servers = std::mem::take(&mut granted.servers);
    let mcp_servers: Vec<_> = servers.keys().cloned().collect();
    rules.expect_servers(mcp_servers.iter().map(String::as_str));
    let (faulty_entries, grants_by_caller) = Default::default();
    let mcp = UpstreamsConfig {
        servers,
        grants: vec![Grant::everything()],
        faulty_entries,
        grants_by_caller,
        login_folder: granted.login_folder.clone(),
        ..granted
    };
    let host = Host::start(config.limits, false, mcp, CallPolicy::default(), config.ledger, config.modules).await?;
    let layers = host.sandbox.layers;
    let mut is_fit = (layers.seccomp || config.allow_no_seccomp) && access_problems.is_empty();
    println!("cells        a trial cell ran");
    println!(
        "seccomp      {}",
        if layers.seccomp { "yes" } else { "no: the server starts only with --allow-no-seccomp" }
    );
    println!(
        "landlock     {}",
        if layers.landlock { "yes" } else { "no: only seccomp keeps cells from files and the network" }
    );
    println!("rlimits      yes");
    println!("memory       {} for the server and all cells", ByteSize(config.limits.memory_bytes as u64));
    if host.sandbox.memory_in_use() > config.limits.memory_bytes {
        println!("memory       the empty host already takes more than that, so it would refuse every cell");
        is_fit = false;
    }
    let descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let remark = if descriptors < config.limits.open_cells as u64 { ", fewer than --max-cells needs" } else { "" };
    println!("descriptors  {descriptors}{remark}");
    match (&access_problems[..], config.access.has_credentials()) {
        ([], true) => println!("credentials  loaded"),
        ([], false) => println!("credentials  none: whoever reaches the listener may call"),
        (problems, _) => problems.iter().for_each(|problem| println!("credentials  {problem}")),
    }

    if let Err(error) = Seals::load(config.seals) {
        println!("seals        {error:#}");
        is_fit = false;
    }
    is_fit &= print_ledger(&host.ledger).await;

    granted.faulty_entries.iter().for_each(|problem| println!("mcp          {}", visible(problem)));
    is_fit &= granted.faulty_entries.is_empty();
    is_fit &= print_servers(&host, mcp_servers, &granted, &rules).await?;
    host.stop().await;

    let Some(turns) = config.turns else {
        println!("codex        not set up; give --codex or --app-server to forward turns");
        return Ok(ExitCode::from(u8::from(!is_fit)));
    };
    let place = match &turns.app_server {
        AppServer::Own(program) => program.display().to_string(),
        AppServer::Attached { url, .. } => url.clone(),
    };
    match turns.probe().await {
        Ok((release, mut problems)) => {
            println!("codex        {} at {place}", release.escape_debug());
            match release::check(&release) {
                Ok(warning) => warning.iter().for_each(|warning| println!("codex        {warning}")),
                Err(error) => problems.push(error.to_string()),
            }
            if let Some(refusal) = host.ledger.why_there_is_none() {
                println!("codex        turns cannot have a conversation or a budget: {refusal}");
            }
            println!("codex        at most {} conversations are loaded at once", turns.agent.conversations);
            problems.iter().for_each(|problem| println!("codex        {problem}"));
            is_fit &= problems.is_empty();
        }
        Err(error) => {
            is_fit = false;
            println!("codex        not reachable: {error:#}");
        }
    }
    Ok(ExitCode::from(u8::from(!is_fit)))
}

/// Tries each server, and returns whether all work and every guard fits one of their tools.
async fn print_servers(
    host: &Host,
    names: Vec<String>,
    granted: &UpstreamsConfig,
    rules: &Rules,
) -> anyhow::Result<bool> {
    let mut problems = 0;
    let mut complain = |problem: String| {
        println!("mcp          {}", visible(&problem));
        problems += 1;
    };
    let mut servers = Vec::new();
    for name in names {
        let toolbox = host.toolbox(&Caller::default(), &Credentials::default(), std::slice::from_ref(&name))?;
        let Some(upstream) = toolbox.as_ref().and_then(|toolbox| toolbox.upstreams().next()) else { continue };
        let mut tools = None;
        let tried = match upstream.connect(true).await {
            Ok(()) => upstream.try_login().await,
            failure => failure,
        };
        match (tried, upstream.view().missing_credential()) {
            (Ok(()), _) => {
                let (guard, listed) = (&upstream.view().spec.guard, upstream.listed().borrow().clone());
                print_fates(&name, guard, &listed.offered, granted, rules);
                for pattern in guard.unmatched(&listed.all) {
                    complain(format!(
                        "{name}: its config names the tool {pattern:?}, and the server lists no such tool"
                    ));
                }
                tools = Some(listed.all.clone());
            }
            (Err(_), Some(credential)) => {
                println!("mcp          {name}: not tried, since each caller brings the credential {credential:?}")
            }
            (Err(failure), None) => {
                let words = failure.quotation.map(|words| format!(": {words}")).unwrap_or_default();
                complain(format!("{name}: not available: {}{words}", failure.cause));
            }
        }
        servers.push((name, tools));
    }
    rules.find_idle_guards(&servers).into_iter().for_each(complain);
    Ok(problems == 0)
}

/// Returns whether the host is fit. It is without a ledger too, unless one has been given.
async fn print_ledger(ledger: &Ledger) -> bool {
    if let Some(refusal) = ledger.why_there_is_none() {
        println!("ledger       none, so scripts cannot pause or use a named session: {refusal}");
        return true;
    }
    let checked = ledger.check().await;
    match &checked {
        Ok(()) => println!("ledger       ready: {}", ledger.describe()),
        Err(error) => println!("ledger       not usable, so scripts cannot pause or use a named session: {error:#}"),
    }
    if checked.is_ok() && ledger.is_by_folder() {
        println!("             a run_id or a session_id holds only in this working folder, unless you give --ledger");
    }
    checked.is_ok() || !ledger.options.location.is_given()
}

/// Prints what becomes of a call to each tool, and for whom that differs.
fn print_fates(server: &str, guard: &Guard, tools: &[Definition], granted: &UpstreamsConfig, rules: &Rules) {
    println!("mcp          {server}: {} tools", tools.len());
    rules.note_listed(server, tools);
    granted
        .grants
        .iter()
        .chain(granted.grants_by_caller.values().flatten())
        .for_each(|grant| grant.warn_if_idle(server, tools));
    let callers: std::collections::BTreeSet<_> =
        rules.callers().chain(granted.grants_by_caller.keys().map(String::as_str)).collect();
    for tool in tools {
        let fate = |caller| {
            let is_granted = granted.grants_of(caller).iter().any(|grant| grant.covers(server, &tool.tool.name));
            if is_granted { describe_fate(rules, guard, caller, tool) } else { "not in allow_mcp".into() }
        };
        let usual = fate("");
        let exceptions = callers.iter().map(|caller| (caller, fate(caller))).filter(|(_, own)| *own != usual);
        let exceptions: String = exceptions.map(|(caller, own)| format!("; for {caller}: {own}")).collect();
        println!("tool         {}", visible(&format!("{server}/{}: {usual}{exceptions}", tool.tool.name)));
    }
}

fn describe_fate(rules: &Rules, guard: &Guard, caller: &str, tool: &Definition) -> String {
    let affecting = rules.affecting(caller, tool);
    let steps = affecting.iter().map(|rule| {
        let effect = match rule.then {
            Effect::Allow => "allow",
            Effect::Ask => "ask",
            Effect::Deny => "deny",
        };
        let condition = rule.when.as_ref().map(|when| format!(" when {when}")).unwrap_or_default();
        format!("{effect}{condition} ({})", rule.name)
    });
    let is_read_only = tool.marks().read_only;
    let fallback = match guard.asks_about(&tool.tool.name, is_read_only) {
        Some(true) => "ask (the client's config)",
        Some(false) => "allow (the client's config)",
        None if is_read_only => "allow",
        None => "allow, but ask in an MCP client",
    };
    let otherwise = affecting.last().is_none_or(|rule| rule.when.is_some()).then(|| fallback.into());
    steps.chain(otherwise).collect::<Vec<_>>().join(", else ")
}
