//! Compiles the protos with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

const PROTOS: [&str; 3] =
    ["cellhost/v1/agent_service.proto", "cellhost/v1/cell_service.proto", "codex/code_mode/v1/code_mode.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let mut compiler = protox::Compiler::new(["proto"])?;
    // Source info carries the comments that reflection serves as the API reference.
    compiler.include_source_info(true).include_imports(true).open_files(PROTOS)?;
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    let client = tonic_prost_build::configure().build_server(false).build_transport(false);
    let server = tonic_prost_build::configure().build_client(false).codec_path("crate::grpc::codec::LeanCodec");
    for (side, builder) in [("client", client), ("server", server)] {
        fs::create_dir_all(out.join(side))?;
        builder.out_dir(out.join(side)).btree_map(".").compile_fds(compiler.file_descriptor_set())?;
    }
    Ok(())
}
