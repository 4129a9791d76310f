//! The command line.

use crate::support::{Server, assert_has, cellhost, finish};

#[tokio::test]
async fn the_readmes_example_runs() {
    let readme = include_str!("../../README.md");
    let line = readme.lines().find_map(|line| line.strip_prefix("cargo run -- ")).unwrap();
    let mut shell = tokio::process::Command::new("sh");
    let (status, output, errors) =
        finish(shell.args(["-c", &format!("\"$0\" {line}"), crate::support::BINARY]), "").await;
    assert_eq!(status, 0, "{errors}");
    assert_has(readme, output.trim());
    assert_eq!(output.lines().count(), 3);
}

#[tokio::test]
async fn run_reports_how_the_cell_ended() {
    let server = Server::start(&[]).await;
    let run = async |source: &[u8]| {
        let tools = ["--tool", "echo=cat", "--tool", "words=echo no json", "--tool", "slow=sleep 600"];
        finish(cellhost().args(["run", "-", "--server", &server.url]).args(tools), source).await
    };
    let hostile = r#"text(await tools.echo({s: "$(false); '"})); notify('n'); tools.slow(); exit()"#;
    let (status, output, errors) = run(hostile.as_bytes()).await;
    assert_eq!((status, &*errors), (0, "n\n"));
    assert!(output.starts_with("{\"s\":\"$(false); '\"}\n[Note: "), "{output}");
    assert_eq!(run(b"\xEF\xBB\xBF#!node\r\n\r\ntext(`a\r\nb`)\r\n").await, (0, "a\nb\n".into(), String::new()));
    let failing: [(&[u8], _); 4] = [
        (b"throw new Error('boom')", "Error: boom"),
        (b"await tools.words()", "words: the command's output is not JSON"),
        (b"await new Promise(() => {})", "nothing can settle"),
        (b"\xFF\xFE1\0", "not UTF-8"),
    ];
    for (source, words) in failing {
        let (status, _, errors) = run(source).await;
        assert_eq!(status, 1);
        assert_has(errors, words);
    }
}

#[tokio::test]
async fn bad_command_lines_say_what_is_wrong() {
    let bad: [(&[&str], _, _); 7] = [
        (&["serve", "--listen", "grpc://0.0.0.0:0"], 1, "--allow-unauthenticated"),
        (&["--listen", "grpc://localhost:1"], 1, "grpc://IP:PORT"),
        (&["--otel-trace-exporter", "no url"], 1, "not a URL"),
        (&["--no-such-flag"], 2, "--no-such-flag"),
        (&["serve", "--max-cell-memory", "lots"], 2, "512MiB"),
        (&["serve", "--listen", "grpc://127.0.0.1:0", "--max-cell-memory", "1B"], 1, "the trial cell failed"),
        (&["run", "no-such-file.js"], 1, "no-such-file.js"),
    ];
    for (arguments, expected, words) in bad {
        let (status, output, errors) = finish(cellhost().args(arguments), "").await;
        assert_eq!((status, &*output), (expected, ""), "{arguments:?}");
        assert_has(errors, words);
    }
}

#[tokio::test]
async fn without_arguments_it_serves_stdio_until_that_ends() {
    let (status, _, errors) = finish(&mut cellhost(), "").await;
    assert_eq!((status, &*errors), (0, ""));
}
