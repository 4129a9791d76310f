//! The ledger on a real PostgreSQL, and the URL that names it.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use tokio::process::{Child, Command};

use crate::support::{Files, assert_has, cellhost, certificates::Authority, eventually, finish};

pub struct Postgres {
    pub url: String,
    files: Files,
    _process: Child,
}

impl Postgres {
    pub async fn start(authority: &Authority) -> Self {
        let files = Files::new();
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        // PostgreSQL refuses to run as root, and in a user namespace it is not.
        let unprivileged = |program| {
            let mut command = Command::new("unshare");
            command.args(["--user", "--map-user=1", "--map-group=1", program, "-D", &files.path("data")]);
            command.kill_on_drop(true);
            command
        };
        let (status, _, errors) =
            finish(unprivileged("initdb").args(["--username=u", "--auth=trust", "--no-sync"]), "").await;
        assert_eq!(status, 0, "{errors}");
        let (certificate, key) = authority.certify_server(&files);
        fs::set_permissions(&key, fs::Permissions::from_mode(0o600)).unwrap();
        let mut postgres = unprivileged("postgres");
        postgres.args(["-F", "-h", "127.0.0.1", "-k", "", "-p", &port, "--ssl=on"]);
        postgres.args([format!("--ssl-cert-file={certificate}"), format!("--ssl-key-file={key}")]);
        let _process = postgres.stderr(Stdio::null()).spawn().unwrap();
        let url = format!("postgres://u@127.0.0.1:{port}/postgres");
        eventually(async || doctor(&url, &files).await.0 == 0).await;
        Self { url, files, _process }
    }
}

/// The exit status, and all that was printed.
async fn doctor(url: &str, home: &Files) -> (i32, String) {
    let mut command = cellhost();
    command.env("HOME", home.path("")).env("CELLHOST_LOG", "trace").args(["doctor", "--ledger", url]);
    let (status, output, errors) = finish(&mut command, "").await;
    (status, output + &errors)
}

#[tokio::test]
async fn no_message_quotes_a_value_of_the_url() {
    let closing = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://u:SECRET@{}/db?sslpassword=SECRET&password=a&SECRET", closing.local_addr().unwrap());
    tokio::spawn(async move { while closing.accept().await.is_ok() {} });
    let (_, printed) = doctor(&url, &Files::new()).await;
    assert_has(&printed, "sslpassword is not supported");
    assert!(!printed.contains("SECRET"), "{printed}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL's initdb and postgres"]
async fn a_root_certificate_is_checked_as_libpq_checks_it() {
    let authority = Authority::new();
    let Postgres { url, files, _process } = Postgres::start(&authority).await;
    let (right, wrong) = (files.write("right.pem", authority.pem()), files.write("wrong.pem", Authority::new().pem()));
    for (query, connects) in [
        ("sslmode=require".to_owned(), true),
        (format!("sslmode=require&sslrootcert={right}"), true),
        (format!("sslmode=require&sslrootcert={wrong}"), false),
        (format!("sslrootcert={wrong}&sslmode=verify-full"), false),
        ("sslrootcert=system".to_owned(), false),
    ] {
        let (status, printed) = doctor(&format!("{url}?{query}"), &files).await;
        assert_eq!(status == 0, connects, "{query}: {printed}");
    }
}
