//! The commands of a bare engine.

use std::{env, io, path::Path, process::ExitCode};

use anyhow::{anyhow, bail};
use rquickjs::{CatchResultExt, Context, Ctx, Runtime, context::EvalOptions};

use crate::test262;

/// Sets a new realm up, with or without cellhost's own rules.
pub type Patch = fn(&Ctx<'_>, bool) -> rquickjs::Result<()>;

pub fn main(patch: Patch) -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    // The sanitizer's frames are several times as large as the usual ones.
    let work = std::thread::Builder::new().stack_size(256 << 20).spawn(move || {
        match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["eval"] => eval(patch, false),
            ["eval", "--own-rules"] => eval(patch, true),
            ["test262", folder, file] => test262::run(patch, Path::new(folder), Path::new(file)),
            _ => bail!("usage: eval [--own-rules] <SCRIPT, or test262 FOLDER FILE"),
        }
    });
    match work.map(|work| work.join()) {
        Ok(Ok(Ok(()))) => return ExitCode::SUCCESS,
        Ok(Ok(Err(error))) => eprintln!("{error}"),
        _ => {}
    }
    ExitCode::FAILURE
}

/// Prints the value of the script on standard input.
fn eval(patch: Patch, has_own_rules: bool) -> anyhow::Result<()> {
    let source = io::read_to_string(io::stdin())?;
    let runtime = Runtime::new()?;
    runtime.set_max_stack_size(16 << 20);
    let text: String = Context::full(&runtime)?.with(|ctx| {
        // The rules know the script by this name.
        let mut options = EvalOptions::default();
        options.filename = Some("exec_main.mjs".into());
        let value = patch(&ctx, has_own_rules).and_then(|()| ctx.eval_with_options(source, options));
        value.catch(&ctx).map_err(|error| anyhow!("{error}"))
    })?;
    print!("{text}");
    Ok(())
}
