//! Faster versions of the engine's JSON and regular expressions. The patches in `patches/speed` call them.
//!
//! They give the engine's own results, or decline and leave the work to it. Whatever they keep, and whatever grows with
//! a script's data, is in the engine's heap.

mod buffer;
mod json;
mod regexp;
mod text;

use rquickjs::Ctx;

pub fn install(ctx: &Ctx<'_>) {
    json::install(ctx);
    regexp::install(ctx);
}
