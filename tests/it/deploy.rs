//! What can be checked of `deploy/` without a container engine or a cluster.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use cellhost::client::Execute;
use rustix::process::Signal;
use tokio::process::Command;

use crate::runs::{answer, run_of};
use crate::support::{
    BINARY, Files, PARK, Server, assert_has, assert_refused, cellhost, eventually, finish, soon, try_cell,
};

async fn output_of(program: &str, args: &[&str]) -> String {
    let mut command = Command::new(program);
    let (status, stdout, stderr) = finish(command.args(args).current_dir(env!("CARGO_MANIFEST_DIR")), "").await;
    assert_eq!(status, 0, "{stderr}");
    stdout
}

/// A server that is PID 1 of a read-only root that holds only the image's files.
async fn contained(files: &Files, mounts: &[&str]) -> Server {
    let root = files.path("root");
    output_of("deploy/make-root", &[BINARY, &root]).await;
    let mut command = Command::new("bwrap");
    command.args(["--ro-bind", &root, "/", "--proc", "/proc", "--dev", "/dev", "--setenv", "TZ", "Asia/Tokyo"]);
    command.args(mounts).args(["--setenv", "XDG_STATE_HOME", "/var/lib/cellhost"]);
    command.args(["--unshare-user", "--uid", "65532", "--gid", "65532", "--unshare-pid", "--as-pid-1"]);
    command.args(["--die-with-parent", "/usr/local/bin/cellhost", "serve", "--listen=grpc://127.0.0.1:0"]);
    Server::spawn(command.kill_on_drop(true)).await
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn the_images_files_are_enough_for_a_user_who_is_pid_1() {
    let files = Files::new();
    let mut container = contained(&files, &[]).await;
    let client = container.client().await;
    let source = "text(new Date(0).getHours()); text(new Date(0).toLocaleTimeString('en-GB'))";
    assert_eq!(try_cell(&client, source).await.unwrap(), "9\n09:00:00");
    container.signal(container.children("")[0], Signal::TERM);
    assert!(soon(container.process.wait()).await.unwrap().success());
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn the_image_keeps_its_ledger_only_on_a_volume() {
    let files = Files::new();
    let bare = contained(&files, &[]).await;
    let refusal = bare.client().await.run(run_of("await tools.t()")).await.unwrap_err();
    assert_has(refusal.to_string(), "no volume");
    drop(bare);

    let mounted = contained(&files, &["--tmpfs", "/var/lib/cellhost"]).await;
    let client = mounted.client().await;
    let paused = client.run(run_of("await tools.t()")).await.unwrap();
    assert_eq!(client.resume(answer(&paused, 7)).await.unwrap().outcome.text(), "7");
}

#[tokio::test]
#[ignore = "needs prlimit and unshare"]
async fn running_out_of_pids_refuses_cells_until_some_are_free() {
    // The limit does not bind root, and only in a user namespace does it count nobody else's processes.
    let (files, mut command) = (Files::new(), Command::new("unshare"));
    fs::copy(BINARY, files.path("cellhost")).unwrap();
    fs::set_permissions(files.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    command.args(["--user", "prlimit", "--nproc=24", &files.path("cellhost"), "serve", "--listen=grpc://127.0.0.1:0"]);
    if rustix::process::getuid().is_root() {
        command.uid(65532).gid(65532);
    }
    let server = Server::spawn(command.env("TOKIO_WORKER_THREADS", "2").kill_on_drop(true)).await;
    let (session, mut cells) = (server.session().await, Vec::new());
    let refusal = loop {
        match session.execute(Execute::new(format!("yield_control(); {PARK}"))).await {
            // A cell is accepted before its fork, and the host learns of the limit only from one that fails.
            Ok(cell) if cells.len() < 24 => drop(cells.push_mut(cell).wait().await.unwrap()),
            other => break other.expect_err("the limit binds"),
        }
    };
    assert_refused(refusal, cellhost::client::Code::RESOURCE_EXHAUSTED);
    drop(cells);
    eventually(async || session.execute(Execute::new("")).await.is_ok()).await;
}

#[tokio::test]
#[ignore = "needs docker-compose and kubectl"]
async fn the_compose_file_and_the_manifests_are_well_formed() {
    let compose = output_of("docker-compose", &["-f", "deploy/compose.yaml", "--profile", "turns", "config"]).await;
    assert_eq!(compose.matches("\n    read_only: true").count(), 2, "both services have the shared settings");
    let manifests = output_of("kubectl", &["kustomize", "deploy"]).await;
    assert_eq!(manifests.matches("startupProbe").count(), 2, "the patch reaches both kinds of host");
    assert_eq!(manifests.matches("name: CELLHOST_LEDGER").count(), 2, "every replica has the shared ledger");
    assert_eq!(manifests.matches("readOnlyRootFilesystem: true").count(), 3);
}

#[tokio::test]
async fn the_clusters_settings_are_valid() {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/kubernetes/cellhost.toml");

    let files = Files::new();
    let secrets = ["--token-file", &files.write("tokens", "a b"), "--admin-token-file", &files.write("admin", "c")];
    let (status, report, stderr) = finish(cellhost().args(["doctor", "--config"]).arg(file).args(secrets), "").await;
    assert_eq!(status, 0, "{report}{stderr}");
}

#[tokio::test]
#[ignore = "needs HAProxy"]
async fn the_proxys_config_is_valid_with_discovery_and_tls() {
    let (files, pair) = (Files::new(), rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    let pem = files.write("proxy.pem", pair.cert.pem() + &pair.signing_key.serialize_pem());
    let mut command = Command::new("haproxy");
    command.envs(["CELL_HOSTS", "TURN_HOSTS"].map(|name| (name, "localhost"))).env("TLS_PEM", pem);
    command.args(["-c", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/haproxy.cfg")]);
    let (status, _, stderr) = finish(&mut command, "").await;
    assert_eq!(status, 0, "{stderr}");
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn as_pid_1_it_reaps_orphans() {
    let mut command = Command::new("bwrap");
    command.args(["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "--unshare-user", "--unshare-pid"]);
    command.args([
        "--as-pid-1",
        "--die-with-parent",
        BINARY,
        "run",
        "-",
        "--tool",
        "orphan=setsid sleep 0.1 & echo $!",
    ]);
    command.args(["--tool", "exists=read -r pid; [ -d /proc/$pid ] && echo true || echo false"]);
    let source = "const pid = await tools.orphan(); while (await tools.exists(pid)); text('reaped')";
    let (_, stdout, stderr) = finish(command.kill_on_drop(true), source).await;
    assert_eq!(stdout, "reaped\n", "{stderr}");
}

#[tokio::test]
#[ignore = "needs docker-compose and kubectl"]
async fn the_options_for_a_ledger_and_a_gateway_are_well_formed() {
    let both = [
        "LEDGER_PASSWORD=p",
        "docker-compose",
        "-f",
        "deploy/compose.yaml",
        "-f",
        "deploy/compose.ledger.yaml",
        "config",
    ];
    assert!(output_of("env", &both).await.contains("postgres://cellhost:p@ledger"));
    let files = Files::new();
    output_of("cp", &["-r", "deploy/.", &files.path("")]).await;
    let plain = fs::read_to_string(files.path("kustomization.yaml")).unwrap();
    files.write("kustomization.yaml", plain.replace("components: []", "components: [kubernetes/gateway]"));
    let manifests = output_of("kubectl", &["kustomize", &files.path("")]).await;
    assert_eq!(manifests.matches("port: 8080").count(), 3, "{manifests}");
}
