//! Loads the host's own modules on first use, and refuses every import of the cell's.

use rquickjs::{
    Ctx, Error, Module, Object, Result, Value,
    loader::{ImportAttributes, Loader, Resolver},
};

use crate::{cell, define::define, roots, throw::throw, values::string};

/// Starts the name of each of the host's modules. Stack traces leave their frames out.
const OWN: &str = "cellhost:";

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
    // Going through an import finds a module that another has imported before. None of these modules
    // awaits, so all have run when `eval` returns.
    let importer = Module::declare(ctx.clone(), OWN, format!("export * as loaded from './{name}'"))?;
    let (importer, promise) = importer.eval()?;
    promise.result::<Value<'_>>().transpose()?;
    importer.get("loaded")
}

fn declare<'js>(ctx: &Ctx<'js>, name: &str) -> Result<Module<'js>> {
    let (_, bytecode) = BYTECODE.iter().find(|(file, _)| *file == name).ok_or_else(|| Error::new_loading(name))?;
    // SAFETY: the build wrote these bytes with the same release of QuickJS, and they live for ever.
    let module = unsafe { Module::load(ctx.clone(), bytecode) }?;
    module.meta()?.set("host", roots::host(ctx)?)?;
    Ok(module)
}

pub struct Imports;

impl Resolver for Imports {
    fn resolve<'js>(
        &mut self,
        ctx: &Ctx<'js>,
        base: &str,
        name: &str,
        _: Option<ImportAttributes<'js>>,
    ) -> Result<String> {
        if let Some(importer) = base.strip_prefix(OWN) {
            // They are at most one folder deep.
            let folder = importer.rfind('/').filter(|_| name.starts_with("./")).map_or("", |slash| &importer[..=slash]);
            return Ok(format!("{OWN}{folder}{}", name.trim_start_matches(['.', '/'])));
        }
        Err(if cell::with(|cell| cell.compiling) {
            ctx.throw(string(ctx, &format!("Unsupported import in exec: {name}"))?)
        } else {
            throw(ctx, "unsupported import in exec")
        })
    }
}

impl Loader for Imports {
    fn load<'js>(&mut self, ctx: &Ctx<'js>, name: &str, _: Option<ImportAttributes<'js>>) -> Result<Module<'js>> {
        declare(ctx, name)
    }
}
