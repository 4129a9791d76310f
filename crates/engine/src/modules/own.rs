//! The host's own modules, which are loaded on first use.

use rquickjs::{Ctx, Error, Module, Object, Result};

use crate::{define::define, roots};

/// Starts the name of each. Stack traces leave their frames out.
pub const PREFIX: &str = "cellhost:";

/// Each file in `js` by its name, as the build compiled it.
const BYTECODE: &[(&str, &[u8])] = &include!(concat!(env!("OUT_DIR"), "/modules.rs"));

pub fn run_prelude(host: Object<'_>) -> Result<()> {
    let ctx = host.ctx().clone();
    define(&host, "load", load)?;
    roots::set_host(host);
    let exports = load(ctx.clone(), "prelude.js".into())?;
    ctx.drain_jobs().map_err(|_| Error::Unknown)?;
    roots::set_prelude(exports);
    Ok(())
}

fn load(ctx: Ctx<'_>, name: String) -> Result<Object<'_>> {
    super::namespace(ctx, PREFIX, &format!("./{name}"))
}

/// `None` unless the importer is one of these modules.
pub fn resolve(base: &str, name: &str) -> Option<String> {
    let importer = base.strip_prefix(PREFIX)?;
    // They are at most one folder deep.
    let folder = importer.rfind('/').filter(|_| name.starts_with("./")).map_or("", |slash| &importer[..=slash]);
    Some(format!("{PREFIX}{folder}{}", name.trim_start_matches(['.', '/'])))
}

pub fn declare<'js>(ctx: &Ctx<'js>, name: &str) -> Result<Module<'js>> {
    let (_, bytecode) = BYTECODE.iter().find(|(file, _)| *file == name).ok_or_else(|| Error::new_loading(name))?;
    // SAFETY: the build wrote these bytes with the same release of QuickJS, and they live for ever.
    let module = unsafe { Module::load(ctx.clone(), bytecode) }?;
    module.meta()?.set("host", roots::host(ctx)?)?;
    Ok(module)
}
