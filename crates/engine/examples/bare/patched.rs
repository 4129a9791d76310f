//! QuickJS with cellhost's patches, and none of a cell's globals. `check-patches` runs it.

mod runner;
mod test262;

fn main() -> std::process::ExitCode {
    runner::main(cellhost_engine::patch_realm)
}
