//! Reads the small text files that people write: settings, tokens and certificates.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, bail, ensure};
use cellhost_frames::{Limit, LimitOf, MIB};

const LARGEST_BYTES: usize = 4 * MIB;

pub fn read(path: &Path) -> anyhow::Result<String> {
    let read = || {
        let mut content = Vec::new();
        File::open(path)?.take(LARGEST_BYTES as u64 + 1).read_to_end(&mut content)?;
        decode(content, Limit::FileSize, LARGEST_BYTES)
    };
    read().with_context(|| format!("reading {}", path.display()))
}

/// Classic Mac OS ends lines with a bare carriage return, and some editors can still save files that way.
pub fn has_bare_carriage_returns(text: &str) -> bool {
    text.lines().any(|line| line.trim_end().contains('\r'))
}

/// UTF-8, with or without a byte-order mark.
pub fn decode(content: Vec<u8>, limit: LimitOf, bytes: usize) -> anyhow::Result<String> {
    ensure!(content.len() <= bytes, "it is larger than {}", limit(bytes));
    let text = String::from_utf8(content).context("it is not UTF-8 text; save it as UTF-8")?;
    Ok(text.strip_prefix('\u{FEFF}').map(Into::into).unwrap_or(text))
}

pub fn is_sendable(token: &str) -> bool {
    token.bytes().all(|byte| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\''))
}

/// The lines that are neither blank nor comments, with their numbers.
pub fn entries(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..)
        .zip(text.lines().flat_map(|line| line.split('\r')).map(str::trim))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}

pub fn single_token(text: &str) -> anyhow::Result<&str> {
    match entries(text).collect::<Vec<_>>()[..] {
        [(_, token)] if is_sendable(token) => Ok(token),
        _ => bail!("expected one line that holds only a token, in printable ASCII"),
    }
}

pub fn read_token(file: &Path) -> anyhow::Result<String> {
    single_token(&read(file)?).map(Into::into).with_context(|| file.display().to_string())
}
