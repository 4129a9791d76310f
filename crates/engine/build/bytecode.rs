//! Turns each module in `js` into QuickJS's bytecode, which loads several times faster than source.

use std::{error::Error, fs, path::Path};

use rquickjs::{
    CatchResultExt, Context, Ctx, Module, Runtime, WriteOptions,
    loader::{ImportAttributes, Loader, Resolver},
};

const SOURCES: &str = "js";

/// Writes `modules.rs`: an array of each module's name and bytecode.
pub fn build(out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed={SOURCES}");
    let runtime = Runtime::new()?;
    runtime.set_loader(EmptyImports, EmptyImports);
    let context = Context::full(&runtime)?;
    let mut table = String::new();
    for (index, file) in modules_in("")?.iter().enumerate() {
        let (name, source) = (format!("cellhost:{file}"), fs::read(Path::new(SOURCES).join(file))?);
        let options = WriteOptions { strip_source: true, ..WriteOptions::default() };
        let bytecode = context.with(|ctx| {
            let written = Module::declare(ctx.clone(), &*name, source).and_then(|module| module.write(options));
            written.catch(&ctx).map_err(|error| error.to_string())
        })?;
        fs::write(out.join(format!("{index}.bytecode")), bytecode)?;
        table += &format!("({name:?}, include_bytes!(\"{index}.bytecode\")),");
    }
    Ok(fs::write(out.join("modules.rs"), format!("[{table}]"))?)
}

fn modules_in(folder: &str) -> std::io::Result<Vec<String>> {
    let mut modules = Vec::new();
    for entry in fs::read_dir(Path::new(SOURCES).join(folder))? {
        let entry = entry?;
        let path = format!("{folder}{}", entry.file_name().display());
        if entry.file_type()?.is_dir() {
            modules.extend(modules_in(&format!("{path}/"))?);
        } else if path.ends_with(".js") {
            modules.push(path);
        }
    }
    modules.sort();
    Ok(modules)
}

/// Compiling a module loads its imports, but its bytecode holds only their names.
struct EmptyImports;

impl Resolver for EmptyImports {
    fn resolve<'js>(
        &mut self,
        _: &Ctx<'js>,
        _: &str,
        name: &str,
        _: Option<ImportAttributes<'js>>,
    ) -> rquickjs::Result<String> {
        Ok(name.into())
    }
}

impl Loader for EmptyImports {
    fn load<'js>(
        &mut self,
        ctx: &Ctx<'js>,
        name: &str,
        _: Option<ImportAttributes<'js>>,
    ) -> rquickjs::Result<Module<'js>> {
        Module::declare(ctx.clone(), name, "")
    }
}
