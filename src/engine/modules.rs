//! The cell's module, which may import nothing, and the host's own, which are loaded on first use.

use std::{cell::OnceCell, ffi::CString, thread::LocalKey};

use rquickjs::{
    Ctx, Error, Function, Module, Object, Persistent, Promise, Result, Value,
    loader::{ImportAttributes, Loader, Resolver},
    qjs,
};

use super::{cell, convert::string, define};

pub const CELL_FILE: &str = "exec_main.mjs";

/// Starts the name of each of the host's modules. Stack traces leave their frames out.
const OWN: &str = "cellhost:";

/// Each file in `js` by its name, as the build compiled it.
const BYTECODE: &[(&str, &[u8])] = &include!(concat!(env!("OUT_DIR"), "/modules.rs"));

type Root = OnceCell<Persistent<Object<'static>>>;

thread_local! {
    /// The Rust functions that the host's modules find at `import.meta.host`.
    static HOST: Root = const { OnceCell::new() };
    /// What the prelude exports.
    static PRELUDE: Root = const { OnceCell::new() };
}

fn root<'js>(ctx: &Ctx<'js>, root: &'static LocalKey<Root>) -> Result<Object<'js>> {
    root.with(|root| root.get().cloned()).ok_or(Error::Unknown)?.restore(ctx)
}

pub fn run_prelude(host: Object<'_>) -> Result<()> {
    let ctx = host.ctx().clone();
    define(&host, "load", load)?;
    HOST.with(|root| _ = root.set(Persistent::save(&ctx, host)));
    let exports = load(ctx.clone(), "prelude.js".into())?;
    ctx.drain_jobs().map_err(|_| Error::Unknown)?;
    PRELUDE.with(|root| _ = root.set(Persistent::save(&ctx, exports)));
    Ok(())
}

pub fn host<'js>(ctx: &Ctx<'js>) -> Result<Object<'js>> {
    root(ctx, &HOST)
}

/// A function that the prelude exports.
pub fn prelude<'js>(ctx: &Ctx<'js>, name: &str) -> Result<Function<'js>> {
    root(ctx, &PRELUDE)?.get(name)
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
    module.meta()?.set("host", host(ctx)?)?;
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
            super::convert::throw(ctx, "unsupported import in exec")
        })
    }
}

impl Loader for Imports {
    fn load<'js>(&mut self, ctx: &Ctx<'js>, name: &str, _: Option<ImportAttributes<'js>>) -> Result<Module<'js>> {
        declare(ctx, name)
    }
}

/// The cell's source, parsed.
pub struct Compiled<'js>(Value<'js>);

/// Goes round `Module::declare`, which refuses a source with a NUL in it.
pub fn compile_cell<'js>(ctx: &Ctx<'js>, source: &str) -> Result<Compiled<'js>> {
    if may_read_regexp_statics(source) {
        prelude(ctx, "trackMatches")?.call::<_, ()>(())?;
    }
    let (terminated, file) = ([source.as_bytes(), b"\0"].concat(), CString::new(CELL_FILE)?);
    let flags = (qjs::JS_EVAL_TYPE_MODULE | qjs::JS_EVAL_FLAG_COMPILE_ONLY) as i32;
    // SAFETY: the text is followed by a NUL as QuickJS requires, and the value that it returns is ours.
    let module = unsafe {
        let raw = ctx.as_raw().as_ptr();
        owned(ctx, qjs::JS_Eval(raw, terminated.as_ptr().cast(), source.len() as _, file.as_ptr(), flags))
    };
    module.map(Compiled)
}

fn may_read_regexp_statics(source: &str) -> bool {
    let harmless = ["(", ".escape", ".prototype"];
    source.split("RegExp").skip(1).any(|after| !harmless.iter().any(|usage| after.starts_with(usage)))
}

impl<'js> Compiled<'js> {
    pub fn evaluate(self) -> Result<Promise<'js>> {
        let ctx = self.0.ctx();
        // SAFETY: `JS_EvalFunction` consumes the reference that is made for it, and returns one that is ours.
        let promise = unsafe {
            let raw = ctx.as_raw().as_ptr();
            owned(ctx, qjs::JS_EvalFunction(raw, qjs::JS_DupValue(raw, self.0.as_raw())))
        };
        promise?.get()
    }
}

/// # Safety
/// `value` belongs to `ctx`, and the caller gives up one reference to it.
pub unsafe fn owned<'js>(ctx: &Ctx<'js>, value: qjs::JSValue) -> Result<Value<'js>> {
    // SAFETY: as the caller promises.
    unsafe { if qjs::JS_IsException(value) { Err(Error::Exception) } else { Ok(Value::from_raw(ctx.clone(), value)) } }
}
