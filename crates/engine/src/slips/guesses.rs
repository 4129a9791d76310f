//! The notes for fields that a script has read, and that neither a result's schema nor any value of that kind has.

use cellhost_catalog::{Place, Schema, member_path, near_miss};
use cellhost_frames::text::abridge;
use rquickjs::Ctx;

use super::kinds::{self, Kind};
use crate::{cell, definitions, slip_table::Origin, source::Facts};

const MOST_NOTES: usize = 3;
const LISTED_BYTES: usize = 400;
/// Scripts and the language test for these, and expect them to be absent.
pub const USUALLY_ABSENT: [&str; 6] = ["then", "toJSON", "error", "errors", "isError", "_meta"];

pub fn notes(ctx: &Ctx<'_>) -> Vec<String> {
    if !kinds::has_guesses(ctx) {
        return Vec::new();
    }
    let (Ok(kinds), facts) = (kinds::all(ctx), super::facts()) else { return Vec::new() };
    let roots = cell::with(|cell| cell.slips.kinds.clone());
    let mut notes = Vec::from_iter(unawaited(&kinds, &facts).into_iter().chain(unopened(&kinds, &facts)));
    for &(origin, root) in roots.iter().filter(|(origin, _)| *origin != Origin::Other) {
        if descendants(&kinds, root as usize).iter().all(|kind| kind.guesses.is_empty()) {
            continue;
        }
        let relatives = roots.iter().filter(|(other, _)| other.tool() == origin.tool() && *other != Origin::Other);
        let family: Vec<_> = relatives.flat_map(|(_, root)| descendants(&kinds, *root as usize)).collect();
        let output = origin.tool().and_then(definitions::schemas).map(|schemas| schemas.output.clone());
        let schema = Schema::parse(&output.unwrap_or_default());
        let mut review = Review { kinds: &kinds, family, facts: &facts, origin, notes: &mut notes };
        review.visit_root(root as usize, &schema);
    }
    notes.truncate(MOST_NOTES);
    notes
}

fn unawaited(kinds: &[Kind], facts: &Facts) -> Option<String> {
    let mut guesses = kinds.get(kinds::PROMISES)?.guesses.iter();
    let name = guesses.find(|name| !facts.assigns(name) && !USUALLY_ABSENT.contains(&name.as_str()))?;
    Some(format!("The script read `{}` of a Promise, and got undefined: an await is missing.", member_path(name)))
}

fn unopened(kinds: &[Kind], facts: &Facts) -> Option<String> {
    let is_known = |name: &str| matches!(name, "value" | "reason" | "then" | "toJSON") || facts.assigns(name);
    let name = member_path(kinds.get(kinds::SETTLED)?.guesses.iter().find(|name| !is_known(name))?);
    Some(format!(
        "The script read `{name}` of an item from Promise.allSettled, and got undefined. Write `.value{name}`."
    ))
}

/// The kind and all within it. Kinds form a tree.
fn descendants(kinds: &[Kind], root: usize) -> Vec<&Kind> {
    let (mut found, mut waiting) = (Vec::new(), vec![root]);
    while let Some(next) = waiting.pop() {
        if let Some(kind) = kinds.get(next).filter(|_| next > 0) {
            found.push(kind);
            waiting.extend(kind.fields.iter().map(|(_, inner)| *inner).chain(kind.items));
        }
    }
    found
}

struct Review<'r> {
    kinds: &'r [Kind],
    /// All the kinds from the same tool.
    family: Vec<&'r Kind>,
    facts: &'r Facts,
    origin: Origin,
    notes: &'r mut Vec<String>,
}

impl Review<'_> {
    fn visit_root(&mut self, root: usize, schema: &Schema) {
        let Some(kind) = self.kinds.get(root) else { return };
        match self.origin {
            // The blocks of its `content` differ by their type, and the output schema describes only one member.
            Origin::McpResult(_) => {
                self.review(kind, "result", &[]);
                if let Some((_, structured)) = kind.fields.iter().find(|(name, _)| name == "structuredContent") {
                    self.visit(*structured, "result.data".into(), &[schema.root()]);
                }
            }
            Origin::Text(_) => self.visit(root, "data".into(), &[schema.root()]),
            Origin::Csv => self.visit(root, "rows".into(), &[]),
            Origin::Result(_) | Origin::Other => self.visit(root, "result".into(), &[schema.root()]),
        }
    }

    fn visit(&mut self, id: usize, path: String, places: &[Place<'_>]) {
        let Some(kind) = self.kinds.get(id).filter(|_| id > 0) else { return };
        self.review(kind, &path, places);
        let members = |name: &str| places.iter().map(|place| place.member(name)).collect::<Vec<_>>();
        for (name, inner) in kind.fields.iter().filter(|(_, inner)| *inner > 0) {
            self.visit(*inner, path.clone() + &member_path(name), &members(name));
        }
        if let Some(items) = kind.items {
            let values = kind.fields.iter().flat_map(|(name, _)| members(name));
            let inner = places.iter().map(|place| place.item(0)).chain(values);
            self.visit(items, path + "[…]", &inner.filter(|place| !place.is_unknown()).collect::<Vec<_>>());
        }
    }

    fn review(&mut self, kind: &Kind, path: &str, places: &[Place<'_>]) {
        let is_declared = |name: &str| places.iter().any(|place| place.declares(name) || place.is_dictionary());
        let wrong: Vec<_> =
            kind.guesses.iter().filter(|name| !is_declared(name) && !self.is_excused(kind, name)).collect();
        if wrong.is_empty() || self.notes.len() >= MOST_NOTES {
            return;
        }
        let mut fields: Vec<_> = kind.fields.iter().map(|(name, _)| name.as_str()).collect();
        fields.extend(places.iter().flat_map(Place::keys).filter(|name| !kind.has(name)));
        let read = wrong.iter().map(|name| {
            let meant = near_miss(name, fields.iter().copied()).map(|meant| format!(" (did you mean {meant}?)"));
            format!("`{path}{}`{}", member_path(name), meant.unwrap_or_default())
        });
        let read = abridge(read.collect::<Vec<_>>().join(" and "), LISTED_BYTES, "…");
        let listed = abridge(fields.join(", "), LISTED_BYTES, "…");
        let instead = match self.origin {
            Origin::McpResult(_) if path == "result" => {
                format!("Its JSON is in `result.data`, and its fields are: {listed}.")
            }
            _ if !fields.is_empty() => format!("The fields there are: {listed}."),
            _ if kind.items.is_some() => format!("`{path}` is an array."),
            _ => format!("`{path}` is an empty object."),
        };
        let name = self.origin.tool().and_then(definitions::name);
        let source = name.map_or_else(|| "CSV.parse".into(), |name| format!("tools.{name}"));
        self.notes.push(format!(
            "The script read {read}, which no result of {source} has, and got undefined. What it did with that may be \
             wrong. {instead}"
        ));
    }

    fn is_excused(&self, kind: &Kind, name: &str) -> bool {
        // The nodes of a tree are of one type, though each depth has its own kind.
        let is_alike = |other: &Kind| {
            let shared = kind.fields.iter().filter(|(field, _)| other.has(field)).count();
            shared > 0 && 2 * shared >= kind.fields.len()
        };
        let exists =
            |field: &str| matches!(field, "length" | "data") || self.family.iter().any(|other| other.has(field));
        let has_own_note =
            name == "structuredContent" && cell::with(|cell| cell.loose_ends.has_read_plain_result_as_mcp);
        USUALLY_ABSENT.contains(&name)
            || has_own_note
            || self.facts.assigns(name)
            || self.facts.expects_absence(name)
                && near_miss(name, kind.fields.iter().map(|(field, _)| &**field)).is_none()
            || self.facts.has_fallback(name, exists)
            || self.family.iter().any(|other| other.has(name) && is_alike(other))
    }
}
