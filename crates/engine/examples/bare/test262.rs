//! Runs one file of test262, as its `INTERPRETING.md` says. It has no second realm and no agents.

use std::{fs, path::Path};

use anyhow::{Context as _, anyhow, ensure};
use rquickjs::{
    ArrayBuffer, Coerced, Context, Ctx, Error, Function, Module, Object, Runtime, Value,
    context::EvalOptions,
    loader::{ImportAttributes, Loader, Resolver},
};
use serde::Deserialize;

use crate::runner::Patch;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    includes: Vec<String>,
    flags: Vec<String>,
    negative: Option<Negative>,
}

#[derive(Deserialize)]
struct Negative {
    r#type: String,
}

pub fn run(patch: Patch, folder: &Path, file: &Path) -> anyhow::Result<()> {
    let source = fs::read_to_string(file)?;
    let header =
        source.split_once("/*---").and_then(|(_, rest)| rest.split_once("---*/")).context("it has no metadata")?.0;
    let metadata: Metadata = serde_saphyr::from_str(header)?;
    let has = |flag: &str| metadata.flags.iter().any(|known| known == flag);

    let usual = ["assert.js", "sta.js"].into_iter().chain(has("async").then_some("doneprintHandle.js"));
    let includes = usual.chain(metadata.includes.iter().map(String::as_str)).filter(|_| !has("raw"));
    let harness =
        includes.map(|name| fs::read_to_string(folder.join("harness").join(name))).collect::<Result<Vec<_>, _>>()?;
    let may_be_strict = !has("noStrict") && !has("raw") && !has("module");
    for is_strict in
        [false, true].into_iter().filter(|&is_strict| if is_strict { may_be_strict } else { !has("onlyStrict") })
    {
        let case = Case { file, source: &source, harness: &harness.join("\n"), is_strict, is_module: has("module") };
        match (case.run(patch)?, &metadata.negative) {
            (Ok(printed), None) => ensure!(!has("async") || printed == "Test262:AsyncTestComplete", "{printed}"),
            (Err(thrown), Some(expected)) => ensure!(thrown.starts_with(&expected.r#type), "{thrown}"),
            (Ok(_), Some(expected)) => return Err(anyhow!("it threw no {}", expected.r#type)),
            (Err(thrown), None) => return Err(anyhow!("{thrown}")),
        }
    }
    Ok(())
}

struct Case<'c> {
    file: &'c Path,
    source: &'c str,
    harness: &'c str,
    is_strict: bool,
    is_module: bool,
}

impl Case<'_> {
    /// What it printed last, or what it threw.
    fn run(&self, patch: Patch) -> anyhow::Result<Result<String, String>> {
        let runtime = Runtime::new()?;
        runtime.set_loader(Files, Files);
        Ok(Context::full(&runtime)?.with(|ctx| {
            patch(&ctx, false).and_then(|()| self.evaluate(&ctx)).map_err(|error| match error {
                Error::Exception => ctx.catch().get::<Coerced<String>>().map(|text| text.0).unwrap_or_default(),
                other => other.to_string(),
            })
        }))
    }

    fn evaluate(&self, ctx: &Ctx<'_>) -> rquickjs::Result<String> {
        let name = self.file.to_string_lossy();
        define_host(ctx)?;
        script(ctx, "harness", self.harness, false)?;
        let module = match self.is_module {
            true => Some(Module::declare(ctx.clone(), &*name, self.source)?.eval()?.1),
            false => script(ctx, &name, self.source, self.is_strict).map(|_| None)?,
        };
        _ = ctx.drain_jobs();
        module.and_then(|promise| promise.result::<Value<'_>>()).transpose()?;
        ctx.globals().get::<_, Object<'_>>("$262")?.get("printed")
    }
}

fn script<'js>(ctx: &Ctx<'js>, name: &str, source: &str, is_strict: bool) -> rquickjs::Result<Value<'js>> {
    let mut options = EvalOptions::default();
    (options.strict, options.filename) = (is_strict, Some(name.into()));
    ctx.eval_with_options(source, options)
}

fn define_host<'js>(ctx: &Ctx<'js>) -> rquickjs::Result<()> {
    let source = "var $262 = { global: this, printed: '' }, print = (text) => { $262.printed = text }; $262";
    let host: Object<'js> = script(ctx, "host", source, false)?.get()?;
    let detach = |buffer: Value<'js>| ArrayBuffer::from_value(buffer).map(|mut buffer| buffer.detach());
    host.set("detachArrayBuffer", Function::new(ctx.clone(), detach)?)?;
    host.set("gc", Function::new(ctx.clone(), |ctx: Ctx<'js>| ctx.run_gc())?)?;
    host.set(
        "evalScript",
        Function::new(ctx.clone(), |ctx: Ctx<'js>, source: String| script(&ctx, "eval", &source, false))?,
    )
}

/// A test imports the files beside it.
struct Files;

impl Resolver for Files {
    fn resolve<'js>(
        &mut self,
        _: &Ctx<'js>,
        base: &str,
        name: &str,
        _: Option<ImportAttributes<'js>>,
    ) -> rquickjs::Result<String> {
        Ok(Path::new(base).with_file_name(name.trim_start_matches("./")).to_string_lossy().into())
    }
}

impl Loader for Files {
    fn load<'js>(
        &mut self,
        ctx: &Ctx<'js>,
        name: &str,
        _: Option<ImportAttributes<'js>>,
    ) -> rquickjs::Result<Module<'js>> {
        Module::declare(ctx.clone(), name, fs::read(name)?)
    }
}
