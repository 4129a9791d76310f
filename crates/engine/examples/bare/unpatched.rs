//! QuickJS as `rquickjs-sys` builds it. This program names nothing of cellhost's, so the linker leaves the patches out.

mod runner;
mod test262;

fn main() -> std::process::ExitCode {
    runner::main(|_, _| Ok(()))
}
