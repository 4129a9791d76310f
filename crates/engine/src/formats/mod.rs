//! The native half of `CSV`, `YAML`, `DOMParser` and `node:zlib`. The modules in `js/formats` are loaded on first use.

mod csv;
mod dom;
mod xml;
mod yaml;
mod zlib;

use rquickjs::{Ctx, Error, Exception, Object, Result};

pub fn install(host: &Object<'_>) -> Result<()> {
    csv::install(host)?;
    yaml::install(host)?;
    dom::install(host)?;
    zlib::install(host)
}

/// The engine has a small buffer for a message, and would cut it inside a character.
fn syntax_error(ctx: &Ctx<'_>, message: String) -> Error {
    Exception::throw_syntax(ctx, &message[..message.floor_char_boundary(250)])
}
