//! Makes `timestamp` and `duration` mean what CEL says. The library's own keep a time's offset, so that `getHours()` is
//! not in UTC, and stop reading at the first mistake, so that `1s30d` is one second.

use std::{mem::take, sync::LazyLock};

use cel::{
    DeclarationError, Env, ExecutionError, IdedExpr,
    common::{
        ast::{CallExpr, Expr},
        types::{CelDuration, CelString, CelTimestamp},
    },
};
use regex::Regex;

use super::tree::parts_of;

/// No operator can write these names.
const IN_UTC: &str = "@in_utc";
const WHOLE: &str = "@whole";

pub fn install(env: &mut Env) -> Result<(), DeclarationError> {
    cel::add_overload!(env, fn in_utc: (CelTimestamp) -> CelTimestamp, name = "@in_utc")?;
    cel::add_overload!(env, fn whole_text: (CelString) -> Result<CelString>, name = "@whole")?;
    cel::add_overload!(env, fn same_duration: (CelDuration) -> CelDuration, name = "@whole")
}

pub fn correct(node: &mut IdedExpr) {
    parts_of(node).into_iter().for_each(correct);
    let Expr::Call(call) = &mut node.expr else { return };
    match &*call.func_name {
        "timestamp" => pass_through(IN_UTC, node),
        "duration" => call.args.iter_mut().for_each(|argument| pass_through(WHOLE, argument)),
        _ => {}
    }
}

fn pass_through(function: &str, node: &mut IdedExpr) {
    let call = CallExpr { func_name: function.into(), target: None, args: vec![take(node)] };
    node.expr = Expr::Call(call);
}

fn in_utc(time: &CelTimestamp) -> CelTimestamp {
    time.inner().to_utc().fixed_offset().into()
}

fn whole_text(text: &CelString<'_>) -> Result<CelString<'static>, ExecutionError> {
    static FORM: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"^[-+]?(0|(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|ms|s|m|h))+)$").ok());
    if FORM.as_ref().is_some_and(|form| form.is_match(text.inner())) {
        Ok(text.inner().trim_start_matches('+').to_owned().into())
    } else {
        Err(ExecutionError::function_error("duration", "write it as 1h30m, with the units h, m, s, ms, us or ns"))
    }
}

fn same_duration(duration: &CelDuration) -> CelDuration {
    (*duration.inner()).into()
}
