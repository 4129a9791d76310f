//! The answer "always for this tool", which the ledger keeps.

use std::collections::HashSet;

use crate::{
    calls::{Call, CallState, CellId, Gate},
    host::Driver,
    ledger::LastingApproval,
};

/// Whether the call asks a question that has been answered for good. If the ledger cannot tell, the user is asked.
pub async fn covers<O>(driver: &mut Driver<O>, call: &Call) -> bool {
    let is_open_to_it = call.state == CallState::Asking && Gate::may_approve_always(call);
    match is_open_to_it.then(|| approval_of(&driver.dispatcher.gate, call)).flatten() {
        Some(approval) => driver.host.ledger.is_approved(&approval).await == Ok(true),
        None => false,
    }
}

pub async fn remember<O>(driver: &mut Driver<O>, cell: CellId, calls: &[Call]) {
    let approvals: HashSet<_> = calls.iter().filter_map(|call| approval_of(&driver.dispatcher.gate, call)).collect();
    for approval in approvals {
        if let Err(refusal) = driver.host.ledger.approve(&approval).await {
            let note = format!("The user chose to allow a tool always, but will be asked again: {}.", refusal.cause());
            return driver.session.add_note(cell, &note);
        }
    }
}

fn approval_of(gate: &Gate, call: &Call) -> Option<LastingApproval> {
    let upstream = gate.upstream_of(call)?;
    Some(LastingApproval {
        caller: gate.caller.name().into(),
        server: upstream.view().spec.digest(),
        tool: call.tool.name.clone(),
        server_name: upstream.name().into(),
    })
}
