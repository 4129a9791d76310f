//! Compiles the messages of a continuation, as the host's own build script does.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../proto");
    let protos = protox::compile(["cellhost/continuation/v1/continuation.proto"], ["../proto"])?;
    Ok(prost_build::compile_fds(protos)?)
}
