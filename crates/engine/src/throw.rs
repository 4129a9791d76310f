//! Makes the errors that the host throws into a script.

use rquickjs::{Ctx, Error, Object, Result, Value};

use crate::{cell, roots, values::string};

/// Where the script is now, for an error that may come later. Nothing, where the host throws strings.
pub fn call_site<'js>(ctx: &Ctx<'js>) -> Result<Option<Object<'js>>> {
    if cell::rules().throw_strings() { Ok(None) } else { roots::prelude(ctx, "blankError")?.call(()) }
}

/// The value with which a failed tool rejects, or that a misused helper throws.
pub fn host_error<'js>(ctx: &Ctx<'js>, site: Option<Object<'js>>, message: &str) -> Result<Value<'js>> {
    site.map_or_else(|| string(ctx, message), |site| roots::prelude(ctx, "withMessage")?.call((site, message)))
}

pub fn throw(ctx: &Ctx<'_>, message: &str) -> Error {
    call_site(ctx).and_then(|site| host_error(ctx, site, message)).map_or_else(|error| error, |value| ctx.throw(value))
}

/// Replaces the pending exception with one of the host's.
pub fn throw_instead(ctx: &Ctx<'_>, message: &str) -> Error {
    ctx.catch();
    throw(ctx, message)
}
