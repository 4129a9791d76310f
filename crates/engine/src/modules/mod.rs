//! Resolves and loads imports: the host's own modules, and those that the caller has supplied.

mod own;
mod supplied;

use std::ffi::CString;

use rquickjs::{
    Ctx, Module, Object, Result, Value,
    loader::{ImportAttributes, Loader, Resolver},
    qjs,
};

pub use self::{own::run_prelude, supplied::fetch};
use crate::{
    cell,
    define::define,
    throw::throw,
    values::{owned, string},
};

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "require", |ctx, name: String| namespace(ctx, "require", &name))
}

/// Imports a module at once, as `importer` would.
fn namespace<'js>(ctx: Ctx<'js>, importer: &str, name: &str) -> Result<Object<'js>> {
    // Going through an import finds a module that another has imported before.
    let source = format!("export * as loaded from {}", serde_json::Value::from(name));
    let (importer, promise) = Module::declare(ctx.clone(), importer, source)?.eval()?;
    match promise.result::<Value<'_>>().transpose()? {
        Some(_) => importer.get("loaded"),
        None => Err(throw(&ctx, &format!("The module {name} has a top-level await, so load it with import"))),
    }
}

/// Goes round `Module::declare`, which refuses a source with a NUL in it.
pub fn compile<'js>(ctx: &Ctx<'js>, file: &str, source: &str) -> Result<Value<'js>> {
    let (terminated, file) = ([source.as_bytes(), b"\0"].concat(), CString::new(file)?);
    let flags = (qjs::JS_EVAL_TYPE_MODULE | qjs::JS_EVAL_FLAG_COMPILE_ONLY) as i32;
    // SAFETY: the text is followed by a NUL as QuickJS requires, and the value that it returns is ours.
    unsafe {
        let raw = ctx.as_raw().as_ptr();
        owned(ctx, qjs::JS_Eval(raw, terminated.as_ptr().cast(), source.len() as _, file.as_ptr(), flags))
    }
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
        if let Some(resolved) = own::resolve(base, name) {
            return Ok(resolved);
        }
        if cell::rules().catch_slips() {
            return supplied::resolve(base, name).map_err(|problem| throw(ctx, &problem));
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
        if name.starts_with(own::PREFIX) { own::declare(ctx, name) } else { supplied::declare(ctx, name) }
    }
}
