//! The modules that a script can import: those of its caller, and `node:zlib`.
//!
//! A script gets a caller's module through a *front*, a small module that re-exports it. A bundled CommonJS package has
//! only a default export, and many ES packages have none, so the front adds whichever the script asks for.

use std::{collections::BTreeSet, fmt::Write, rc::Rc};

use cellhost_frames::{Answer, Report, text::abridge};
use rquickjs::{Ctx, Error, Module, Result, Value, qjs};

use super::own;
use crate::{
    cell, channel, roots,
    source::{Import, Position},
    world,
};

const MODULE: &str = "module:";
const FRONT: &str = "import:";
/// More than the host allows a module's name.
const NAME_BYTES: usize = 300;
const LISTED_BYTES: usize = 600;
const SHOWN_PROBLEMS: usize = 3;

unsafe extern "C" {
    fn JS_MayExport(ctx: *mut qjs::JSContext, module: *mut qjs::JSModuleDef, name: qjs::JSAtom) -> bool;
}

/// Gets the modules that the script names, so that its journal has them wherever it goes on. Returns what is wrong.
pub fn fetch(imports: Vec<(Import, Option<Position>)>) -> Vec<(String, Option<Position>)> {
    let (mut problems, mut missing) = (Vec::new(), BTreeSet::new());
    for (Import { module, named, members, is_guarded }, position) in imports {
        if is_zlib(&module) || problems.len() == SHOWN_PROBLEMS || missing.contains(&module) {
            continue;
        }
        match source_of(&module) {
            Ok(_) => cell::with(|cell| {
                let wanted = cell.wanted_exports.entry(module).or_default();
                members.into_iter().for_each(|name| _ = wanted.entry(name).or_default());
                wanted.extend(named.into_iter().map(|name| (name, true)));
            }),
            Err(_) if is_guarded => {}
            Err(problem) => {
                problems.push((problem, position));
                missing.insert(module);
            }
        }
    }
    problems
}

fn is_zlib(name: &str) -> bool {
    matches!(name, "node:zlib" | "zlib")
}

/// It also gets the modules whose names that one quotes, since it may import them.
fn source_of(name: &str) -> std::result::Result<Rc<str>, String> {
    if let Some(source) = cell::with(|cell| cell.module_sources.get(name).cloned()) {
        return Ok(source);
    }
    let name = &name[..name.floor_char_boundary(NAME_BYTES)];
    // The first line lists the caller's modules. A source follows if there is one.
    let answer = world::lookup(|| match channel::ask(&Report::Import { name: name.into() }) {
        Answer::Module { source: Some(source), names } => format!("{}\n{source}", names.replace('\n', " ")),
        Answer::Module { source: None, names } => names.replace('\n', " "),
        _ => String::new(),
    });
    let Some((names, source)) = answer.split_once('\n') else { return Err(unsupported(name, &answer)) };
    let source = Rc::<str>::from(source);
    cell::with(|cell| cell.module_sources.insert(name.into(), source.clone()));
    let is_quoted = |other: &&str| ['"', '\''].iter().any(|quote| source.contains(&format!("{quote}{other}{quote}")));
    for other in names.split_whitespace().filter(is_quoted) {
        source_of(other)?;
    }
    Ok(source)
}

fn unsupported(name: &str, names: &str) -> String {
    let known: Vec<_> = names.split_whitespace().chain(["node:zlib"]).collect();
    format!(
        "Unsupported import in exec: {name}. A script can import only {}. Use `tools`, standard JavaScript, or the \
         globals CSV, YAML, DOMParser, URL, Buffer and crypto.",
        abridge(known.join(", "), LISTED_BYTES, "…")
    )
}

pub fn resolve(base: &str, name: &str) -> std::result::Result<String, String> {
    if is_zlib(name) {
        return Ok(format!("{}formats/zlib.js", own::PREFIX));
    }
    source_of(name)?;
    let is_from_module = base.starts_with(MODULE) || base.starts_with(FRONT);
    Ok(format!("{}{name}", if is_from_module { MODULE } else { FRONT }))
}

pub fn declare<'js>(ctx: &Ctx<'js>, resolved: &str) -> Result<Module<'js>> {
    let name = resolved.split_once(':').map_or(resolved, |(_, name)| name);
    let source = source_of(name).map_err(|_| Error::new_loading(name))?;
    if ["RegExp.$", "RegExp.last"].iter().any(|usage| source.contains(usage)) {
        roots::prelude(ctx, "trackMatches")?.call::<_, ()>(())?;
    }
    // A long number in a module is not the script's slip, and gets no note.
    let rounded = cell::with(|cell| cell.loose_ends.rounded_number.take());
    let declared = if resolved.starts_with(MODULE) {
        Module::declare(ctx.clone(), resolved, &*source)
    } else {
        let module = super::compile(ctx, &format!("{MODULE}{name}"), &source);
        module.and_then(|module| Module::declare(ctx.clone(), resolved, front(name, &module)))
    };
    cell::with(|cell| cell.loose_ends.rounded_number = rounded);
    declared
}

fn front(name: &str, module: &Value<'_>) -> String {
    let quoted = serde_json::Value::from(name);
    let mut front = format!("import * as all from {quoted}; export * from {quoted};");
    if !may_export(module, "default") {
        return front + "export default all;";
    }
    // Writing to a string cannot fail.
    _ = write!(front, "export {{ default }} from {quoted};");
    let wanted = cell::with(|cell| cell.wanted_exports.remove(name)).unwrap_or_default();
    for (index, (export, is_named)) in wanted.iter().enumerate().filter(|(_, (export, _))| !may_export(module, export))
    {
        let problem = serde_json::Value::from(format!("The module {name} has no export named {export}"));
        let export = serde_json::Value::from(export.as_str());
        _ = write!(front, "const e{index} = all.default?.[{export}]; export {{ e{index} as {export} }};");
        if *is_named {
            _ = write!(front, "if (e{index} === undefined) throw new SyntaxError({problem});");
        }
    }
    front
}

fn may_export(module: &Value<'_>, name: &str) -> bool {
    let ctx = module.ctx().as_raw().as_ptr();
    // SAFETY: the value is a compiled module of this context. The atom is released after its only use.
    unsafe {
        let atom = qjs::JS_NewAtomLen(ctx, name.as_ptr().cast(), name.len() as _);
        let may_export = JS_MayExport(ctx, qjs::JS_VALUE_GET_PTR(module.as_raw()).cast(), atom);
        qjs::JS_FreeAtom(ctx, atom);
        may_export
    }
}
