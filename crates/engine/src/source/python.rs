//! Tells a script that is written in Python.

pub const ADVICE: &str = "It looks as if this is Python. Write JavaScript, and print with text().";

/// For a source that has failed as JavaScript.
pub fn is_likely(source: &str) -> bool {
    let is_python = |line: &str| {
        let starts = |words: &[&str]| words.iter().any(|word| line.starts_with(word));
        let opens_block =
            starts(&["def ", "async def ", "for ", "while ", "if ", "elif ", "with ", "except", "class "]);
        opens_block && line.ends_with(':')
            || matches!(line, "try:" | "else:")
            || line.starts_with("from ") && line.contains(" import ")
            || line.starts_with("import ") && !line.contains(['"', '\'', '{', '*'])
            || starts(&["print(", "# "])
            || line.contains(" for ") && line.contains(" in ") && line.contains('[')
            || ["(f\"", "= f\"", "(f'", "= f'", "lambda "].iter().any(|mark| line.contains(mark))
    };
    !has_javascript(source) && source.lines().map(str::trim).any(is_python)
}

/// For a source that is valid JavaScript too. It would make its calls, and only then fail to assign or print.
pub fn is_certain(source: &str) -> bool {
    let assigns = |line: &str| {
        line.split_once(" = ").is_some_and(|(name, _)| name.chars().all(|c| c.is_alphanumeric() || c == '_'))
    };
    source.contains("\nprint(") && !has_javascript(source) && !source.contains('`') && source.lines().any(assigns)
}

fn has_javascript(source: &str) -> bool {
    let declares =
        |line: &str| ["const ", "let ", "var ", "function "].iter().any(|word| line.trim_start().starts_with(word));
    source.contains("=>") || source.contains("globalThis") || source.lines().any(declares)
}
