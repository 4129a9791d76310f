//! The two objects through which Rust and the host's own JavaScript reach each other.

use std::{cell::OnceCell, thread::LocalKey};

use rquickjs::{Ctx, Error, Function, Object, Persistent, Result};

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

pub fn host<'js>(ctx: &Ctx<'js>) -> Result<Object<'js>> {
    root(ctx, &HOST)
}

/// A function that the prelude exports.
pub fn prelude<'js>(ctx: &Ctx<'js>, name: &str) -> Result<Function<'js>> {
    root(ctx, &PRELUDE)?.get(name)
}

pub fn set_host(host: Object<'_>) {
    HOST.with(|root| _ = root.set(Persistent::save(&host.ctx().clone(), host)));
}

pub fn set_prelude(exports: Object<'_>) {
    PRELUDE.with(|root| _ = root.set(Persistent::save(&exports.ctx().clone(), exports)));
}
