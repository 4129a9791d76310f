//! Builds the two parts of the engine that are not Rust.

mod bytecode;
mod quickjs;

use std::{env, error::Error, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    bytecode::build(&out)?;
    quickjs::build(&out)
}
