//! A tool call, from the script's request to the settling of its promise.

use cellhost_frames::{CallError, CallResult, Delivery, HttpHead, Limit, Report};
use rquickjs::{Ctx, Error, Function, Object, Persistent, Promise, Result, Value, function::Opt};

use super::{
    input::{self, Input},
    validation,
};
use crate::{
    call_table::OpenCall,
    cell, channel,
    define::define,
    definitions,
    helpers::too_large,
    mcp, notes, results, roots, slips,
    throw::{call_site, host_error},
    values::lossy,
};

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "call", call)?;
    define(host, "abortCall", abort)
}

/// `opened` is told the call's number, by which it can be aborted.
fn call<'js>(
    ctx: Ctx<'js>,
    tool: usize,
    input: Value<'js>,
    wants_response: Opt<bool>,
    opened: Opt<Function<'js>>,
) -> Result<Promise<'js>> {
    let input = input::read(tool, &input)?;
    let ((promise, resolve, reject), site) = (ctx.promise()?, call_site(&ctx)?);
    let mut undeclared_keys = match admit(&ctx, tool, &input) {
        Ok(undeclared_keys) => undeclared_keys,
        Err(problem) => {
            reject.call::<_, ()>((tool_error(&ctx, site, tool, &problem, Delivery::NotSent, None)?,))?;
            return Ok(promise);
        }
    };

    let input = input.json;
    let is_garbled = |json: &String| json.contains("[object Object]") || json.contains("[object Promise]");
    if cell::has_own_rules() && input.as_ref().is_some_and(is_garbled) {
        cell::with(|cell| _ = cell.loose_ends.tool_given_object_text.get_or_insert(tool));
    }
    let input_bytes = input.as_ref().map_or(0, String::len);
    let is_sent = cell::with(|cell| cell.calls.can_send_at_once(input_bytes));
    let waiting = input.as_deref().filter(|_| !is_sent).map(|json| rquickjs::String::from_str(ctx.clone(), json));
    let waiting = waiting.transpose()?.map(|json| Persistent::save(&ctx, json));
    let [resolve, reject] = [resolve, reject].map(|settler| Persistent::save(&ctx, settler));
    let site = site.map(|site| Persistent::save(&ctx, site));
    let waiting_keys = if is_sent { Vec::new() } else { std::mem::take(&mut undeclared_keys) };
    let wants_response = wants_response.0 == Some(true) && cell::rules().catch_slips();
    let open =
        OpenCall { tool, input_bytes, is_sent, wants_response, resolve, reject, site, undeclared_keys: waiting_keys };
    let call = cell::with(|cell| cell.calls.insert(open, waiting));
    if is_sent {
        channel::send(&Report::Call { call, tool, input, undeclared_keys });
    }
    opened.0.map(|opened| opened.call::<_, ()>((call,))).transpose()?;
    Ok(promise)
}

/// Returns the places of the input's undeclared keys, or why the call must not be sent.
fn admit(ctx: &Ctx<'_>, tool: usize, input: &Input) -> std::result::Result<Vec<String>, String> {
    if let Some(problem) = input.json.as_deref().and_then(|json| too_large("the tool call failed: its input", json)) {
        return Err(problem);
    }
    let verdict = validation::judge(ctx, tool, input);
    if let Some(refusal) = verdict.refusal {
        slips::see_refusal(&refusal);
        return Err(refusal);
    }
    if let Some(most) = cell::with(|cell| cell.calls.refuse_if_spent()) {
        return Err(CallError::not_sent(format_args!("the script has reached {}", Limit::ToolCalls(most))).message);
    }
    verdict.notes.into_iter().for_each(slips::add_note);
    slips::see_outgoing(input.json.as_deref().unwrap_or_default());
    Ok(verdict.undeclared_keys)
}

/// The number 0 stands for a call that was never opened.
fn abort<'js>(ctx: Ctx<'js>, call: u64, reason: Value<'js>) -> Result<()> {
    if call == 0 {
        return describe_abort(&ctx, &reason, Delivery::NotSent);
    }
    let Some(open) = cell::with(|cell| cell.calls.remove(call)) else { return Ok(()) };
    if open.is_sent {
        channel::send(&Report::Cancel { call });
    }
    let described = describe_abort(&ctx, &reason, if open.is_sent { Delivery::Unknown } else { Delivery::NotSent });
    open.reject.restore(&ctx)?.call::<_, ()>((reason,)).and(described)
}

fn describe_abort<'js>(ctx: &Ctx<'js>, reason: &Value<'js>, delivery: Delivery) -> Result<()> {
    if reason.is_object() && cell::with(|cell| cell.rules.show_delivery()) {
        roots::prelude(ctx, "describeAbort")?.call::<_, ()>((reason, delivery.name()))?;
    }
    Ok(())
}

/// Sends the waiting calls that there is room for. It runs after the script's microtasks, so that aborting a batch
/// of calls does not start the rest of the batch one by one.
pub fn send_waiting(ctx: &Ctx<'_>) -> Result<()> {
    while let Some((call, tool, input, undeclared_keys)) = cell::with(|cell| cell.calls.next_to_send()) {
        let input = input.map(|json| lossy(&json.restore(ctx)?)).transpose()?;
        channel::send(&Report::Call { call, tool, input, undeclared_keys });
    }
    Ok(())
}

pub fn settle<'js>(ctx: &Ctx<'js>, call: u64, result: CallResult) -> Result<()> {
    let Some(OpenCall { tool, wants_response, resolve, reject, site, .. }) = cell::with(|cell| cell.calls.remove(call))
    else {
        return Ok(());
    };
    let site = site.map(|site| site.restore(ctx)).transpose()?;
    let (settler, value) = match value_of(ctx, tool, wants_response, site, result) {
        Ok(value) => (resolve, value),
        // Besides a tool's failure, this is valid JSON that is nested too deep for the engine.
        Err(Error::Exception) => (reject, ctx.catch()),
        Err(error) => return Err(error),
    };
    settler.restore(ctx)?.call((value,))
}

/// What the call resolves to. If it failed, this throws what it rejects with.
fn value_of<'js>(
    ctx: &Ctx<'js>,
    tool: usize,
    wants_response: bool,
    site: Option<Object<'js>>,
    result: CallResult,
) -> Result<Value<'js>> {
    let fail = |message: &str, delivery, fields| {
        Err(ctx.throw(tool_error(ctx, site.clone(), tool, message, delivery, fields)?))
    };
    results::let_go_of_large();
    if wants_response && matches!(result, CallResult::Json(_) | CallResult::McpJson(_)) {
        slips::add_remark(tool, "had `{ response: true }`, which has an effect only on an API's operation.");
    }
    match result {
        CallResult::Json(json) => plain_value(ctx, tool, json),
        CallResult::Http(json, head) => {
            slips::see_answer(tool, &head, wants_response);
            let body = plain_value(ctx, tool, json)?;
            if !wants_response {
                return Ok(body);
            }
            let HttpHead { status, headers, next, .. } = *head;
            slips::see_json(&headers);
            let next = next.map(|json| ctx.json_parse(json)).transpose()?;
            let response = roots::prelude(ctx, "responseOf")?.call((status, ctx.json_parse(headers)?, body, next))?;
            results::see_response(tool);
            Ok(response)
        }
        CallResult::McpJson(json) => {
            slips::see_json(&json);
            let (bytes, value) = (json.len(), ctx.json_parse(json)?);
            mcp::mark_result(&value)?;
            let failure: Option<Object<'js>> =
                if cell::has_own_rules() { roots::prelude(ctx, "mcpFailure")?.call((&value,))? } else { None };
            match failure {
                Some(fields) => fail(&lossy(&fields.get("message")?)?, Delivery::Failed, Some(fields.into_value())),
                None => results::see_mcp(tool, &value, bytes).map(|()| value),
            }
        }
        CallResult::Failed(CallError { message, fields, delivery }) => {
            slips::see_json(&message);
            fail(&message, delivery, fields.map(|json| ctx.json_parse(json)).transpose()?)
        }
    }
}

fn plain_value<'js>(ctx: &Ctx<'js>, tool: usize, json: String) -> Result<Value<'js>> {
    slips::see_json(&json);
    let value = ctx.json_parse(json)?;
    notes::see_plain_result(&value)?;
    results::see_plain(tool, &value).map(|()| value)
}

fn tool_error<'js>(
    ctx: &Ctx<'js>,
    site: Option<Object<'js>>,
    tool: usize,
    message: &str,
    delivery: Delivery,
    fields: Option<Value<'js>>,
) -> Result<Value<'js>> {
    let error = host_error(ctx, site, message)?;
    let name = definitions::name(tool).filter(|_| cell::has_own_rules());
    if error.is_object() && (name.is_some() || fields.is_some()) {
        let delivery = cell::with(|cell| cell.rules.show_delivery()).then(|| delivery.name());
        roots::prelude(ctx, "describeFailure")?.call::<_, ()>((&error, name, delivery, fields))?;
    }
    Ok(error)
}
