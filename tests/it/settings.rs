//! Flags, variables, the TOML file, their reference page and `cellhost doctor`.

use crate::support::{Files, Server, assert_has, cellhost, fake::Fake, finish};

#[tokio::test]
async fn a_flag_beats_a_variable_which_beats_the_file() {
    let files = Files::new();
    let file = files.write("a.toml", "\u{feff}listen = 'grpc://127.0.0.1:0'\r\n\r\nmax-cell-memory = '16MiB'\r\n");
    let cases: [(&[_], &[_], _); 3] = [
        (&[], &[], "16 MiB"),
        (&[("CELLHOST_MAX_CELL_MEMORY", "17MiB")], &[], "17 MiB"),
        (&[("CELLHOST_MAX_CELL_MEMORY", "17MiB")], &["--max-cell-memory=18 MiB"], "18 MiB"),
    ];
    for (variables, flags, limit) in cases {
        let mut command = cellhost();
        let server =
            Server::spawn(command.envs(variables.to_vec()).args(["serve", "--config", &file]).args(flags)).await;
        assert_has(format!("{:?}", server.run("'x'.repeat(99e6)").await.state), limit);
    }
}

#[tokio::test]
async fn a_mistake_in_the_file_names_its_line() {
    let files = Files::new();
    for (mistake, words) in [
        ("max_cels = 1", "line 3: there is no setting \"max_cels\"; the nearest is max_cells"),
        ("max_memory = 'lots'", "line 3: max_memory: expected a size"),
        ("shutdown_grace = 30", "line 3: shutdown_grace: expected a time"),
        ("log_format = 'xml'", "line 3: log_format: expected one of: text, json"),
        ("max_cells = ", "line 3: "),
        ("[callers.red]\nmax_turns = 0", "line 4: max_turns: must be above 0"),
    ] {
        let file = files.write("a.toml", format!("# limits\n\n{mistake}\n"));
        let (status, _, stderr) = finish(cellhost().args(["doctor", "--config", &file]), "").await;
        assert_ne!(status, 0);
        assert_has(stderr, words);
    }
}

#[tokio::test]
async fn the_reference_page_has_every_flag() {
    let help = finish(cellhost().args(["serve", "--help"]), "").await.1;
    let flags: Vec<_> = help.lines().filter_map(|line| line.split_whitespace().next()?.strip_prefix("--")).collect();
    assert!(flags.len() > 40, "{help}");
    for flag in flags {
        assert_has(include_str!("../../docs/settings.md"), &format!("`--{flag}`"));
    }
}

#[tokio::test]
async fn the_doctor_reports_the_sandbox_and_codex() {
    let fake = Fake::start().await;
    let (status, report, _) = finish(fake.as_codex_of(cellhost().arg("doctor")), "").await;
    assert_eq!(status, 0, "{report}");
    assert_has(&report, "seccomp      yes");
    assert_has(&report, "fake-codex");

    let (status, report, _) = finish(cellhost().args(["doctor", "--codex", &Files::new().path("absent")]), "").await;
    assert_eq!(status, 1);
    assert_has(report, "not reachable");
}
