//! Compiles the protos with protox, so that building needs no `protoc`, and chooses how the program is linked.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

const SERVICES: [&str; 4] = [
    "cellhost/v1/admin_service.proto",
    "cellhost/v1/agent_service.proto",
    "cellhost/v1/cell_service.proto",
    "codex/code_mode/v1/code_mode.proto",
];
const STORED: [&str; 2] = ["cellhost/continuation/v1/continuation.proto", "cellhost/ledger/v1/ledger.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let mut compiler = protox::Compiler::new(["proto"])?;
    // Source info carries the comments that reflection serves as the API reference.
    compiler.include_source_info(true).include_imports(true).open_files(SERVICES)?;
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    let client = tonic_prost_build::configure().build_server(false).build_transport(false);
    let server = tonic_prost_build::configure().build_client(false).codec_path("crate::grpc::codec::LeanCodec");
    // The server reads and writes the `Session` stream itself: `src/grpc/front.rs` says why.
    let mut served = compiler.file_descriptor_set();
    for service in served.file.iter_mut().flat_map(|file| &mut file.service) {
        service.method.retain(|method| method.name() != "Session");
    }
    for (side, builder, protos) in [("client", client, compiler.file_descriptor_set()), ("server", server, served)] {
        fs::create_dir_all(out.join(side))?;
        builder.out_dir(out.join(side)).btree_map(".").compile_fds(protos)?;
    }
    tonic_prost_build::configure().btree_map(".").compile_fds(protox::compile(STORED, ["proto"])?)?;

    // Both choices below go by this machine's C library. Another linker, such as zig's, may be aiming at an older one.
    if env::var_os("RUSTC_LINKER").is_some() {
        return Ok(());
    }
    if loader_takes_packed_relocations() {
        // The server and its zygote each apply tens of thousands of them at start-up.
        println!("cargo:rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
    if let Some(unwinder) = static_unwinder() {
        // One shared library fewer to load, and five mappings fewer to copy at each fork.
        println!("cargo:rustc-link-arg-bins=-Wl,--whole-archive,{},--no-whole-archive", unwinder.display());
    }
    Ok(())
}

fn static_unwinder() -> Option<PathBuf> {
    let is_static = env::var("CARGO_CFG_TARGET_FEATURE").ok()?.contains("crt-static");
    (env::var("HOST") == env::var("TARGET") && env::var("TARGET").ok()?.ends_with("linux-gnu") && !is_static)
        .then_some(())?;
    let found = Command::new("cc").arg("-print-file-name=libgcc_eh.a").output().ok()?.stdout;
    Some(PathBuf::from(String::from_utf8(found).ok()?.trim())).filter(|path| path.is_absolute())
}

fn loader_takes_packed_relocations() -> bool {
    let glibc =
        Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok().and_then(|output| {
            String::from_utf8(output.stdout).ok()?.trim().strip_prefix("glibc 2.")?.parse::<u32>().ok()
        });
    env::var("HOST") == env::var("TARGET") && glibc >= Some(36)
}
