//! Compiles QuickJS from the source that `rquickjs-sys` ships, with the patches in `patches` applied.
//!
//! The linker meets this copy before the one in `rquickjs-sys`, and so never takes that one.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
};

const PATCHES: &str = "patches";
/// These change no result. The feature `stock` leaves them out.
const SPEED_PATCHES: &str = "patches/speed";

/// GCC would otherwise merge the interpreter's jumps, which the processor then predicts badly, and copy a value as one
/// vector just after writing it in two halves, which stalls. A flag that the compiler lacks is left out.
const SPEED_FLAGS: [&str; 7] = [
    "-mtune-ctrl=^sse_unaligned_load_optimal,^sse_unaligned_store_optimal",
    "-fno-gcse",
    "-fno-crossjumping",
    "-fno-tree-slp-vectorize",
    "-fno-semantic-interposition",
    "-fvect-cost-model=cheap",
    "-fno-plt",
];

pub fn build(out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed={PATCHES}");
    let stock = stock_sources().ok_or("cannot find the source of QuickJS in the build folder of rquickjs-sys")?;
    let mut source = fs::read_to_string(stock.join("quickjs.c"))?;
    let mut patches = patches_in(PATCHES)?;
    if env::var_os("CARGO_FEATURE_STOCK").is_none() {
        patches.extend(patches_in(SPEED_PATCHES)?);
    }
    for path in patches {
        // Git may have checked the patch out with CRLF.
        let patch = fs::read_to_string(&path)?.replace("\r\n", "\n");
        source = diffy::apply(&source, &diffy::Patch::from_str(&patch)?)
            .map_err(|error| format!("{} does not apply to this release of QuickJS: {error}", path.display()))?;
    }
    fs::write(out.join("quickjs.c"), source)?;

    let mut compiler = cc::Build::new();
    compiler.file(out.join("quickjs.c")).include(stock).define("_GNU_SOURCE", None).define("NDEBUG", None);
    // Unoptimised, the interpreter's frames are so large that scripts would recurse less deep than in a release.
    compiler.opt_level(2).debug(false).warnings(false).link_lib_modifier("+whole-archive");
    for flag in SPEED_FLAGS {
        compiler.flag_if_supported(flag);
    }
    Ok(compiler.try_compile("cellhost_quickjs")?)
}

/// In the order in which they apply.
fn patches_in(folder: &str) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "patch"));
    paths.sort();
    Ok(paths)
}

/// `rquickjs-sys` copies its sources beside its library. Cargo lists the folders of a build dependency's
/// libraries in the search path of this script. `cargo check` does not, so the folders beside this script come next.
fn stock_sources() -> Option<PathBuf> {
    let builds = fs::read_dir(env::current_exe().ok()?.ancestors().nth(2)?).ok()?.flatten();
    let mut beside: Vec<_> = builds
        .filter(|build| build.file_name().to_string_lossy().starts_with("rquickjs-sys-"))
        .map(|build| build.path().join("out"))
        .collect();
    beside.sort_by_key(|folder| std::cmp::Reverse(fs::metadata(folder).and_then(|folder| folder.modified()).ok()));
    env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap_or_default())
        .chain(beside)
        .find(|folder| folder.join("quickjs.c").is_file())
}
