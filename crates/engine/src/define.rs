//! Hands Rust functions to scripts.

use rquickjs::{Function, Object, Value, function::IntoJsFunc};

/// Makes a Rust function a property of `target`.
pub fn define<'js, P>(
    target: &Object<'js>,
    name: &str,
    function: impl IntoJsFunc<'js, P> + 'js,
) -> rquickjs::Result<()> {
    let function = Function::new(target.ctx().clone(), function)?.with_name(name)?;
    // Its closure is outside the heap image, so a script that deletes the property must not free it.
    keep_forever(function.as_value());
    target.set(name, function)
}

fn keep_forever(value: &Value<'_>) {
    std::mem::forget(value.clone());
}
