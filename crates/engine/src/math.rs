//! Correctly rounded `Math` functions, as V8 has. The C library's last digit differs between machines.

use std::ffi::CString;

use rquickjs::{Object, Result, qjs};

use crate::values::owned;

macro_rules! rounded {
    ($($name:ident),*) => {
        [$((stringify!($name).trim_start_matches("f_"), {
            extern "C" fn function(x: f64) -> f64 {
                pxfm::$name(x)
            }
            function as unsafe extern "C" fn(f64) -> f64
        })),*]
    };
}

pub fn install(math: &Object<'_>) -> Result<()> {
    let ctx = math.ctx();
    for (name, function) in rounded![
        f_acos, f_acosh, f_asin, f_asinh, f_atan, f_atanh, f_cbrt, f_cos, f_cosh, f_exp, f_expm1, f_log, f_log10,
        f_log1p, f_log2, f_sin, f_sinh, f_tan, f_tanh
    ] {
        let c_name = CString::new(name)?;
        // SAFETY: QuickJS stores every kind of function in this union and calls it as the kind that is
        // named with it. The value that it returns is ours.
        let value = unsafe {
            let (function, kind) =
                (qjs::JSCFunctionType { f_f: Some(function) }.generic, qjs::JSCFunctionEnum_JS_CFUNC_f_f);
            owned(ctx, qjs::JS_NewCFunction2(ctx.as_raw().as_ptr(), function, c_name.as_ptr(), 1, kind, 0))
        };
        math.set(name, value?)?;
    }
    Ok(())
}
