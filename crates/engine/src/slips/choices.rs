//! The note for a field that a script compares with a text which the field's `enum` lacks.

use cellhost_catalog::{Schema, near_miss};
use cellhost_frames::text::{abridge, quote};

use crate::cell;

/// `Promise.allSettled` and MCP's content blocks give these, whatever a tool's schema says.
const OF_THE_LANGUAGE: [&str; 6] = ["fulfilled", "rejected", "text", "image", "audio", "resource"];
const LISTED_BYTES: usize = 400;

pub fn note() -> Option<String> {
    let (tools, code) =
        cell::with(|cell| (Vec::from_iter(cell.latest_results.keys().copied()), cell.source.code.clone()));
    if !["== \"", "== '", "!= \"", "!= '", "==\"", "=='", "case ", "includes("].iter().any(|test| code.contains(test)) {
        return None;
    }
    // Only the schemas that the checks of inputs have fetched, since to ask for one takes a round trip.
    let known: Vec<_> = cell::with(|cell| tools.iter().map(|tool| cell.schemas.get(tool).cloned().flatten()).collect());
    if !known.iter().flatten().any(|schemas| schemas.output.contains("\"enum\"")) {
        return None;
    }
    let are_all_typed = known.iter().all(|schemas| schemas.as_ref().is_some_and(|schemas| !schemas.output.is_empty()));
    let schemas: Vec<_> = known.iter().flatten().map(|schemas| Schema::parse(&schemas.output)).collect();
    let facts = super::facts();
    facts.comparisons().find_map(|(field, text)| {
        let choices = schemas.iter().map(|schema| schema.choices_of(field)).collect::<Option<Vec<_>>>()?.concat();
        if choices.is_empty() || choices.contains(&text) || OF_THE_LANGUAGE.contains(&text) || facts.gives(field, text)
        {
            return None;
        }
        let meant = near_miss(text, choices.iter().copied());
        // A script may test for both spellings.
        if meant.map_or(!are_all_typed, |meant| facts.comparisons().any(|other| other == (field, meant))) {
            return None;
        }
        let listed = abridge(Vec::from_iter(choices.iter().map(|choice| quote(choice))).join(", "), LISTED_BYTES, "…");
        Some(format!(
            "The script compares `{field}` with {}, which it never is. Its values are: {listed}.",
            quote(text)
        ))
    })
}
