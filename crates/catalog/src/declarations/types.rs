//! One JSON Schema as a TypeScript type. What has no such form becomes `unknown`.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::{
    fingerprint::Fingerprints,
    prose::comment,
    shared::{Detail, Shared, TooLong},
};
use crate::{
    pointer::{local_pointer, pointer_key},
    tool::is_identifier,
};

const DEEPEST: usize = 48;
/// A longer pattern beside a `format` is a generator's spelling of that format.
const SHORT_PATTERN_BYTES: usize = 32;
const NAME_BYTES: usize = 40;
/// In brief, a longer `enum` gives way to its type.
const BRIEF_VALUES: usize = 32;
const KINDS: [&str; 7] = ["object", "array", "string", "number", "integer", "boolean", "null"];
const REMARKABLE: [&str; 11] = [
    "default",
    "format",
    "pattern",
    "minimum",
    "exclusiveMinimum",
    "maximum",
    "exclusiveMaximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
];

/// The alternatives of a union. None at all is `never`.
type Union = Vec<String>;
type Rendered<T = Union> = Result<T, TooLong>;

const UNKNOWN: &str = "unknown";

pub struct Types<'a> {
    root: &'a Value,
    fingerprints: Fingerprints<'a>,
    all: &'a mut Shared,
    /// By JSON pointer. Each target of a `$ref` is declared once, however often it is used.
    aliases: HashMap<String, (String, Progress)>,
    waiting: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Waiting,
    Open,
    Declared,
}

#[derive(Clone, Copy, Default)]
struct Place {
    depth: usize,
    /// Inside an object or an array, where an alias may refer to itself.
    is_enclosed: bool,
}

impl Place {
    fn beside(self) -> Self {
        Self { depth: self.depth + 1, ..self }
    }

    fn inside(self) -> Self {
        Self { depth: self.depth + 1, is_enclosed: true }
    }
}

impl<'a> Types<'a> {
    /// Adds the aliases that the type needs to `all`.
    pub fn of(root: &'a Value, all: &'a mut Shared) -> Rendered<String> {
        let fingerprints = Fingerprints::new(root);
        let mut types = Self { root, fingerprints, all, aliases: HashMap::new(), waiting: Vec::new() };
        let rendered = types.render(root, Place::default())?;
        while let Some(pointer) = types.waiting.pop() {
            types.declare(&pointer, Place::default())?;
        }
        Ok(bare(&rendered))
    }

    fn render(&mut self, schema: &Value, place: Place) -> Rendered {
        self.all.spend(";")?;
        let Some(keywords) = schema.as_object().filter(|_| place.depth < DEEPEST) else {
            return Ok(if *schema == false { Vec::new() } else { unknown() });
        };
        // Generators write this for a branch that nothing matches, such as zod's `undefined`.
        if keywords.get("not").is_some_and(|not| *not == true || not.as_object().is_some_and(Map::is_empty)) {
            return Ok(Vec::new());
        }
        let mut parts = vec![self.own(keywords, place)?];
        if let Some(target) = schema["$ref"].as_str() {
            parts.push(self.reference(target, place)?);
        }
        for choices in [&schema["anyOf"], &schema["oneOf"]].into_iter().filter_map(Value::as_array) {
            let choices: Vec<_> =
                choices.iter().map(|choice| self.annotated(choice, place.beside())).collect::<Rendered<_>>()?;
            parts.push(choices.concat());
        }
        for part in list(&schema["allOf"]) {
            parts.push(self.render(part, place.beside())?);
        }
        parts.retain(|part| !part.iter().any(|choice| choice == UNKNOWN));
        let mut union = match &parts[..] {
            [] => return Ok(unknown()),
            [_] => parts.concat(),
            _ => vec![parts.iter().map(|part| grouped(part, part.len() > 1)).collect::<Vec<_>>().join(" & ")],
        };
        union.extend((schema["nullable"] == true).then(|| "null".into()));
        union.dedup();
        Ok(union)
    }

    /// What the schema says without its references and combinations.
    fn own(&mut self, keywords: &Map<String, Value>, place: Place) -> Rendered {
        let values =
            keywords.get("const").map(std::slice::from_ref).or_else(|| Some(keywords.get("enum")?.as_array()?));
        if let Some(values) = values.filter(|values| self.all.detail == Detail::Full || values.len() <= BRIEF_VALUES) {
            return values.iter().map(|value| self.literal(value)).collect();
        }
        let has = |keys: [&str; 2]| keys.iter().any(|key| keywords.contains_key(*key));
        let kinds: Vec<_> = match keywords.get("type") {
            Some(Value::Array(kinds)) => {
                KINDS.into_iter().filter(|known| kinds.iter().any(|kind| kind == known)).collect()
            }
            Some(Value::String(kind)) => vec![kind],
            _ if has(["properties", "additionalProperties"]) => vec!["object"],
            _ if has(["items", "prefixItems"]) => vec!["array"],
            _ => return Ok(unknown()),
        };
        let keyword = |name: &str| keywords.get(name).unwrap_or(&Value::Null);
        let render = |kind| match kind {
            "object" => self.object(keyword, place.inside()),
            "array" => self.array(keyword, place.inside()),
            "integer" => Ok("number".into()),
            "string" | "number" | "boolean" | "null" => Ok(kind.into()),
            _ => Ok(UNKNOWN.into()),
        };
        kinds.into_iter().map(render).collect()
    }

    /// A comment and a space, or nothing.
    fn note(&mut self, schema: &Value) -> Rendered<String> {
        let remarks = if self.all.detail == Detail::Full { remarks(schema) } else { String::new() };
        let note = comment(&remarks).map(|comment| comment + " ").unwrap_or_default();
        self.all.spend(&note).map(|()| note)
    }

    /// For a schema that has no name to carry its note.
    fn annotated(&mut self, schema: &Value, place: Place) -> Rendered {
        let mut union = self.render(schema, place)?;
        if let Some(first) = union.first_mut().filter(|first| *first != UNKNOWN) {
            first.insert_str(0, &self.note(schema)?);
        }
        Ok(union)
    }

    /// JSON is a type as it stands.
    fn literal(&mut self, value: &Value) -> Rendered<String> {
        let text = value
            .to_string()
            .replace('\u{2028}', "\\u2028")
            .replace('\u{2029}', "\\u2029")
            .replace('\u{85}', "\\u0085");
        self.all.spend(&text).map(|()| text)
    }

    fn object<'v>(&mut self, keyword: impl Fn(&str) -> &'v Value, place: Place) -> Rendered<String> {
        let required = list(keyword("required")).iter().filter_map(Value::as_str);
        let mut required: serde_json::Map<_, _> = required.map(|name| (name.into(), Value::Null)).collect();
        let mut members = Vec::new();
        for (name, schema) in keyword("properties").as_object().into_iter().flatten() {
            let is_required = required.swap_remove(name).is_some();
            members.push(self.property(name, schema, is_required, place)?);
        }
        for name in required.keys() {
            members.push(self.property(name, &Value::Null, true, place)?);
        }
        let (others, has_patterns) = (keyword("additionalProperties"), keyword("patternProperties").is_object());
        if members.is_empty() && !has_patterns {
            members.push(format!("[key: string]: {}", bare(&self.render(others, place)?)));
        } else if has_patterns || others.is_object() || *others == true {
            // An index signature must cover the named properties too.
            members.push(format!("[key: string]: {UNKNOWN}"));
        }
        Ok(format!("{{ {} }}", members.join("; ")))
    }

    fn property(&mut self, name: &str, schema: &Value, is_required: bool, place: Place) -> Rendered<String> {
        let key =
            if is_identifier(name) { self.all.spend(name).map(|()| name.into())? } else { self.literal(&name.into())? };
        let note = self.note(schema)?;
        Ok(format!("{note}{key}{}: {}", if is_required { "" } else { "?" }, bare(&self.render(schema, place)?)))
    }

    fn array<'v>(&mut self, keyword: impl Fn(&str) -> &'v Value, place: Place) -> Rendered<String> {
        let (leading, rest) = match keyword("items") {
            Value::Array(leading) => (&leading[..], keyword("additionalItems")),
            items => (list(keyword("prefixItems")), items),
        };
        let mut element = |schema| {
            let union = self.annotated(schema, place)?;
            Ok(grouped(&union, union.len() > 1 || union.iter().any(|choice| choice.contains(" & "))))
        };
        if leading.is_empty() {
            return Ok(element(rest)? + "[]");
        }
        let least = keyword("minItems").as_u64().unwrap_or(0);
        let mut items = Vec::new();
        for (index, schema) in (0..).zip(leading) {
            items.push(element(schema)? + if index < least { "" } else { "?" });
        }
        if *rest != false && *keyword("maxItems") != leading.len() {
            items.push(format!("...{}[]", element(rest)?));
        }
        Ok(format!("[{}]", items.join(", ")))
    }

    /// Only a place in the same schema is followed.
    fn reference(&mut self, target: &str, place: Place) -> Rendered {
        let Some(pointer) = local_pointer(target, self.root) else { return Ok(unknown()) };
        if !self.aliases.contains_key(&*pointer) {
            let fingerprint = self.fingerprints.of(&pointer);
            let alias = match self.all.declared.get(&fingerprint) {
                Some(name) => (name.clone(), Progress::Declared),
                None => {
                    let name = self.new_name(&pointer);
                    self.all.spend(&name)?;
                    self.all.declared.insert(fingerprint, name.clone());
                    self.waiting.push(pointer.to_string());
                    (name, Progress::Waiting)
                }
            };
            self.aliases.insert(pointer.to_string(), alias);
        }
        // Declaring such a target at once finds the cycles that TypeScript forbids: those through no object or array.
        if !place.is_enclosed {
            self.declare(&pointer, place.beside())?;
        }
        let usable =
            self.aliases.get(&*pointer).filter(|(_, progress)| place.is_enclosed || *progress != Progress::Open);
        let Some((name, _)) = usable else { return Ok(unknown()) };
        self.all.spend(name).map(|()| vec![name.clone()])
    }

    fn declare(&mut self, pointer: &str, place: Place) -> Rendered<()> {
        let Some((name, progress @ Progress::Waiting)) = self.aliases.get_mut(pointer) else { return Ok(()) };
        *progress = Progress::Open;
        let (name, schema) = (name.clone(), self.root.pointer(pointer).unwrap_or(&Value::Null));
        let rendered = bare(&self.render(schema, place)?);
        let about = self.note(schema)?;
        self.all.aliases += &format!("{about}type {name} = {rendered};\n");
        self.aliases.insert(pointer.into(), (name, Progress::Declared));
        Ok(())
    }

    /// `T_` keeps it apart from keywords and from TypeScript's own types.
    fn new_name(&mut self, pointer: &str) -> String {
        let last = pointer_key(pointer.rsplit_once('/').map_or("Root", |(_, last)| last));
        let last = last.chars().take(NAME_BYTES).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
        let mut name = format!("T_{}", last.collect::<String>());
        while !self.all.alias_names.insert(name.clone()) {
            name += &self.all.alias_names.len().to_string();
        }
        name
    }
}

/// What a schema says that its type cannot.
fn remarks(schema: &Value) -> String {
    // Generators give every integer the bounds of a safe one.
    let is_telling = |value: &&Value| value.as_f64().is_none_or(|number| number.abs() < 9e15);
    let repeats_format = |keyword: &str| {
        keyword == "pattern"
            && schema["format"].is_string()
            && schema["pattern"].as_str().is_some_and(|pattern| pattern.len() > SHORT_PATTERN_BYTES)
    };
    let facts = REMARKABLE
        .iter()
        .filter(|keyword| !repeats_format(keyword))
        .filter_map(|keyword| Some(format!("{keyword} {}", schema.get(keyword).filter(is_telling)?)));
    let facts = Some(facts.collect::<Vec<_>>().join(", ")).filter(|facts| !facts.is_empty());
    schema["description"].as_str().unwrap_or_default().to_owned()
        + &facts.map(|facts| format!(" ({facts})")).unwrap_or_default()
}

fn unknown() -> Union {
    vec![UNKNOWN.into()]
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn bare(union: &Union) -> String {
    if union.is_empty() { "never".into() } else { union.join(" | ") }
}

fn grouped(union: &Union, needs_parentheses: bool) -> String {
    if needs_parentheses { format!("({})", bare(union)) } else { bare(union) }
}
