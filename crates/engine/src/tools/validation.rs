//! Decides whether a call's input may be sent.

use std::rc::Rc;

use cellhost_catalog::{InputCheck, UndeclaredKey};
use rquickjs::Ctx;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::input::{Input, OddKind, Oddity};
use crate::{
    cell,
    definitions::{name, schemas},
    slips::{self, Garble},
    source::{LiteralCall, Position},
    world,
};

/// How many calls a failure before the run names.
const SHOWN_CALLS: usize = 5;
/// A larger Number is a measurement, and no id.
const LARGEST_ID: f64 = u64::MAX as f64;

/// It is part of a journal.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Verdict {
    /// Why the call must not be sent, if it must not.
    pub refusal: Option<String>,
    pub notes: Vec<String>,
    pub undeclared_keys: Vec<String>,
}

pub fn judge(ctx: &Ctx<'_>, tool: usize, input: &Input) -> Verdict {
    let (checks_inputs, rules) = cell::with(|cell| (cell.checks_inputs, cell.rules));
    if !rules.catch_slips() {
        let problems = || input_check(tool)?.problems_in_text(input.json.as_deref());
        let refusal = checks_inputs
            .then(|| world::lookup(|| problems().map(|all| breaks_schema(tool, &all)).unwrap_or_default()));
        return Verdict { refusal: refusal.filter(|refusal| !refusal.is_empty()), ..Verdict::default() };
    }
    let may_be_garbled = slips::has_garbled(ctx);
    if !checks_inputs && !may_be_garbled && input.oddities.is_empty() {
        return Verdict::default();
    }
    recorded(|| {
        let mut verdict = Verdict::default();
        verdict.refusal = examine(ctx, tool, input, &mut verdict).err();
        verdict
    })
}

/// A finding as the journal has it. The usual one, that all is well, takes no room there.
fn recorded<T: Default + PartialEq + Serialize + for<'de> Deserialize<'de>>(find: impl FnOnce() -> T) -> T {
    let json = world::lookup(|| match find() {
        found if found == T::default() => String::new(),
        found => serde_json::to_string(&found).unwrap_or_default(),
    });
    if json.is_empty() { T::default() } else { serde_json::from_str(&json).unwrap_or_default() }
}

/// The error is the refusal.
fn examine(ctx: &Ctx<'_>, tool: usize, input: &Input, verdict: &mut Verdict) -> Result<(), String> {
    let name = name(tool).unwrap_or_default();
    let not_called = |problem: String| format!("tools.{name} was not called: {problem}.");
    let noted = |note: String| format!("In a call to tools.{name}, {note}.");
    for oddity in &input.oddities {
        verdict.notes.extend(examine_oddity(tool, oddity).map_err(not_called)?.map(noted));
    }
    let Ok(value) = input.json.as_deref().map(serde_json::from_str::<Value>).transpose() else { return Ok(()) };

    if let Some(garble) = value.as_ref().filter(|_| slips::has_garbled(ctx)).and_then(slips::find_garbled) {
        verdict.notes.extend(examine_garble(tool, &garble).map_err(not_called)?.map(noted));
    }
    let Some(check) = cell::with(|cell| cell.checks_inputs).then(|| input_check(tool)).flatten() else { return Ok(()) };
    let undeclared = value.as_ref().map(|value| check.undeclared_keys(value)).unwrap_or_default();
    verdict.undeclared_keys = UndeclaredKey::places(&undeclared);

    let suspect = undeclared.into_iter().filter(|key| key.meant.is_some() || is_written(ctx, &name, key));
    let (wrong, doubtful): (Vec<_>, Vec<_>) = suspect.partition(|key| is_wrong(tool, key));
    if let Some(problems) = check.problems(value.as_ref(), &wrong) {
        return Err(breaks_schema(tool, &problems));
    }
    let notes = doubtful.iter().take(SHOWN_CALLS).map(UndeclaredKey::problem);
    verdict
        .notes
        .extend(notes.map(|problem| format!("tools.{name} was called, but may have ignored a key: {problem}.")));
    Ok(())
}

/// The error is a reason to refuse the call. Otherwise there may be a note.
fn examine_oddity(tool: usize, Oddity { path, kind, shown }: &Oddity) -> Result<Option<String>, String> {
    match kind {
        OddKind::Lost => Err(format!("{path} is {shown}, which JSON would turn into null")),
        OddKind::Bytes => Err(format!(
            "{path} is {shown}, and the schema does not ask for base64 there. Convert it, with `[...bytes]`, \
             `bytes.toBase64()` or a TextDecoder. An API takes a file as `{{ data: bytes }}`"
        )),
        OddKind::Long if is_milliseconds_as_nanoseconds(shown) => Ok(None),
        OddKind::Long => {
            let problem = format!(
                "{path} is the Number {shown}, which is past Number.MAX_SAFE_INTEGER and so may have lost digits. Pass \
                 a long whole number on as the tool gave it, with no Number() or Math, or read it with `BigInt(text)`"
            );
            if input_check(tool).is_some_and(|check| path.follow(check.root()).wants_integer()) {
                return Err(problem);
            }
            // A rounded id has about 16 significant digits.
            let may_be_id =
                shown.parse().is_ok_and(|number: f64| number.abs() <= LARGEST_ID) && !shown.ends_with("000000");
            Ok(may_be_id.then_some(problem))
        }
    }
}

/// Such as `Date.now() * 1e6`, whose JSON has exactly the digits that the script means.
fn is_milliseconds_as_nanoseconds(digits: &str) -> bool {
    digits.len() == 19 && digits.ends_with("000000") && !digits.ends_with("0000000000000000")
}

fn examine_garble(tool: usize, garble: &Garble) -> Result<Option<String>, String> {
    if !schemas(tool).is_some_and(|schemas| schemas.marks.read_only) {
        return Err(garble.problem());
    }
    // The text of an object has a note of its own.
    Ok((!garble.is_of_object()).then(|| garble.problem()))
}

/// Whether the script made the key up, and did not take it over from a result.
fn is_written(ctx: &Ctx<'_>, tool: &str, UndeclaredKey { key, holder, .. }: &UndeclaredKey<'_>) -> bool {
    let facts = slips::facts();
    facts.writes_in_call(tool, key)
        || facts.writes_object(holder.keys())
        || facts.writes(key) && !slips::is_field_of_a_result(ctx, key)
}

/// An API's description may lack real keys.
fn is_wrong(tool: usize, key: &UndeclaredKey<'_>) -> bool {
    key.meant.is_some() || !schemas(tool).is_some_and(|schemas| schemas.is_operation)
}

/// What is sure to be wrong with each call, whatever the script computes.
pub fn check_literal_inputs(calls: &[(LiteralCall, Option<Position>)]) -> Vec<(String, Option<Position>)> {
    if calls.is_empty() || !cell::with(|cell| cell.checks_inputs) {
        return Vec::new();
    }
    recorded(|| {
        let wrong = calls
            .iter()
            .filter_map(|(call, position)| Some((format!("TypeError: {}", check_literal(call)?), *position)));
        wrong.take(SHOWN_CALLS).collect()
    })
}

fn check_literal(LiteralCall { tool, input }: &LiteralCall) -> Option<String> {
    let tool = cell::with(|cell| cell.tools.lines().position(|known| known == tool))?;
    let check = input_check(tool)?;
    let problems = match input {
        Some(input) => {
            let mut wrong = check.undeclared_keys(&input.json);
            wrong.retain(|key| is_wrong(tool, key));
            check.certain_problems(input, &wrong)
        }
        None => check.problems(None, &[]),
    };
    Some(breaks_schema(tool, &problems?))
}

fn breaks_schema(tool: usize, problems: &str) -> String {
    let name = name(tool).unwrap_or_default();
    format!("tools.{name} was not called: {problems}. describeTool(\"{name}\") shows its input.")
}

/// `None` takes any input.
pub fn input_check(tool: usize) -> Option<Rc<InputCheck>> {
    cell::with(|cell| cell.input_checks.get(&tool).cloned()).unwrap_or_else(|| {
        let check = schemas(tool).and_then(|schemas| InputCheck::new(schemas.checked_input()?)).map(Rc::new);
        cell::with(|cell| cell.input_checks.insert(tool, check.clone()));
        check
    })
}
