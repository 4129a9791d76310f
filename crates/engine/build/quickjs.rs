//! Compiles QuickJS from the source that `rquickjs-sys` ships, with the patches in `patches` applied.
//!
//! The linker meets this copy before the one in `rquickjs-sys`, and so never takes that one.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const PATCHES: &str = "patches";
/// What cellhost's own rules need of the engine. Under any other rules they change no result.
const RULE_PATCHES: &str = "patches/rules";
/// These change no result. The feature `stock` leaves them out.
const SPEED_PATCHES: &str = "patches/speed";

const PROBE: &str = r#"
workspace = {}
package = { name = "probe", edition = "2024" }
lib = { path = "probe.rs" }
dependencies = { rquickjs-sys = { version = "=0.15.0", default-features = false } }
"#;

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
    let stock = stock_sources(out).map_err(|error| format!("cannot find the source of QuickJS: {error}"))?;
    let mut source = fs::read_to_string(stock.join("quickjs.c"))?;
    let mut patches = patches_in(PATCHES)?;
    patches.extend(patches_in(RULE_PATCHES)?);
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
    compiler.file(out.join("quickjs.c")).include(stock).define("_GNU_SOURCE", None);
    // Unoptimised, the interpreter's frames are so large that scripts would recurse less deep than in a release.
    compiler.opt_level(2).debug(false).warnings(false).link_lib_modifier("+whole-archive");
    for flag in SPEED_FLAGS {
        compiler.flag_if_supported(flag);
    }
    if env::var_os("CARGO_FEATURE_SANITIZE").is_some() {
        compiler.opt_level(1).debug(true).flag("-fsanitize=address");
        println!("cargo:rustc-link-lib=asan");
    } else {
        compiler.define("NDEBUG", None);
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

/// Asks cargo about a package that has no other dependency. The real one may have some that this build has not fetched.
fn stock_sources(out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let manifest = out.join("Cargo.toml");
    fs::write(&manifest, PROBE)?;
    let answer = Command::new(env::var("CARGO")?)
        .args(["metadata", "--format-version=1", "--offline", "--filter-platform", &env::var("TARGET")?])
        .arg("--manifest-path")
        .arg(manifest)
        .output()?;
    if !answer.status.success() {
        return Err(String::from_utf8_lossy(&answer.stderr).into());
    }
    let metadata: serde_json::Value = serde_json::from_slice(&answer.stdout)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let package = packages.find(|package| package["name"] == "rquickjs-sys");
    let manifest = package.and_then(|package| package["manifest_path"].as_str()).ok_or("cargo does not list it")?;
    Ok(Path::new(manifest).with_file_name("quickjs"))
}
