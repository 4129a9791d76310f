//! Which releases of Codex can run turns.

use anyhow::ensure;

const TESTED: &str = "0.177.3";
/// Earlier ones take a tool's result only as text, so a script gets another value than its tool gave.
const OLDEST: [u32; 2] = [0, 177];

/// Returns a warning for a release that may work, but has not been tested.
pub fn check(release: &str) -> anyhow::Result<Option<String>> {
    let numbers = Vec::from_iter(release.split(['.', '-']).take(2).map_while(|number| number.parse::<u32>().ok()));
    // A build from source calls itself 0.0.0.
    let is_too_old = numbers.len() == 2 && numbers != [0, 0] && numbers[..] < OLDEST[..];
    ensure!(
        !is_too_old,
        "Codex {} is too old for turns, because it cannot give a script a tool's JSON result; install Codex {TESTED}",
        release.escape_debug()
    );
    let warning = || format!("cellhost is tested with Codex {TESTED}, and not with {}", release.escape_debug());
    Ok((release != TESTED).then(warning))
}
