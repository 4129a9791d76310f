//! Reads an `envFile` as editors do: a value needs no quotes, and nothing in it is filled in.

use std::collections::BTreeMap;

/// Returns the variables, and the numbers of the lines that could not be read.
pub fn parse(text: &str) -> (BTreeMap<String, String>, Vec<usize>) {
    let (mut variables, mut unread, mut lines) = (BTreeMap::new(), Vec::new(), (1..).zip(text.lines()));
    while let Some((number, line)) = lines.next() {
        let line = line.trim().trim_start_matches("export ");
        let Some((name, value)) = line.split_once('=').filter(|(name, _)| !name.starts_with('#')) else {
            unread.extend((!line.is_empty() && !line.starts_with('#')).then_some(number));
            continue;
        };
        let value = match value.trim_start().split_at_checked(1) {
            Some((quote @ ("\"" | "'"), start)) => {
                let mut rest = [start].into_iter().chain(lines.by_ref().map(|(_, line)| line));
                let mut parts = Vec::new();
                if let Some(last) = rest.find_map(|part| {
                    part.split_once(quote).map(|(last, _)| last).or_else(|| (parts.push(part), None).1)
                }) {
                    parts.push(last);
                } else {
                    unread.push(number);
                }
                let whole = parts.join("\n");
                if quote == "\"" { whole.replace("\\n", "\n") } else { whole }
            }
            _ => value.split(" #").next().unwrap_or_default().trim().into(),
        };
        variables.insert(name.trim().into(), value);
    }
    (variables, unread)
}

#[cfg(test)]
mod tests {
    #[test]
    fn values_may_have_spaces_backslashes_and_several_lines() {
        let (variables, unread) = super::parse(
            "# a=b\r\nA=hello world # note\r\nexport B = C:\\new\n\noops\nC=\"one\ntwo\\n#\" # note\nD='$A'",
        );
        assert_eq!(
            serde_json::json!(variables),
            serde_json::json!({ "A": "hello world", "B": "C:\\new", "C": "one\ntwo\n#", "D": "$A" })
        );
        assert_eq!(unread, [5]);
    }
}
