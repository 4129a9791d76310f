//! The names of a catalog's tools in a given room: all of them, or else the groups that they fall into.

use std::collections::BTreeMap;

use crate::words::words;

const START: &str = "Among them: ";

/// Lists every name if that fits, and otherwise the namespaces and then the largest groups within them.
pub fn overview(names: &[&str], room: usize) -> String {
    let all = format!("Their names: {}", names.join(", "));
    if all.len() <= room {
        return all;
    }
    let namespaces = groups(names, |name| Some(&name[..name.find("__")? + 2]));
    let mut by_first_word = groups(names, |name| {
        let start = name.find("__").map_or(0, |end| end + 2);
        let word = words(&name[start..]).next()?;
        let end = start + name[start..].find(word)? + word.len();
        Some(&name[..end + usize::from(name[end..].starts_with('_'))])
    });
    by_first_word.retain(|(_, members)| members.len() < names.len() || namespaces.is_empty());
    let entry = |(start, members): &(&str, Vec<&str>)| match members[..] {
        [only] => only.into(),
        _ => format!("{start}* ({})", members.len()),
    };
    // To show every namespace matters more than to show a count or a tool's name.
    let is_tight =
        namespaces.iter().map(|namespace| entry(namespace).len() + ", ".len()).sum::<usize>() + START.len() > room;
    let entries =
        namespaces.iter().map(|namespace| if is_tight { format!("{}*", namespace.0) } else { entry(namespace) });
    let entries = entries.chain(by_first_word.iter().map(entry));
    // Where there are only a few groups, some whole names show how the tools are called.
    let stride = names.len() / (room / 32).max(1) + 1;
    let samples = by_first_word.iter().filter(|(_, members)| members.len() > 1).flat_map(|(_, members)| members);
    let mut text = String::new();
    for entry in entries.chain(samples.step_by(stride).map(|name| (*name).into())) {
        let entry = format!("{}{entry}", if text.is_empty() { START } else { ", " });
        if text.len() + entry.len() > room {
            break;
        }
        text += &entry;
    }
    text
}

/// The names by their `start`, largest group first.
fn groups<'a>(names: &[&'a str], start: impl Fn(&'a str) -> Option<&'a str>) -> Vec<(&'a str, Vec<&'a str>)> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (start, name) in names.iter().filter_map(|&name| Some((start(name)?, name))) {
        groups.entry(start).or_default().push(name);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, members)| std::cmp::Reverse(members.len()));
    groups
}
