//! The compiler forbids circles between crates. This forbids them between the top-level modules of each crate.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

type Imports = BTreeMap<String, BTreeSet<String>>;

fn text_under(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| text_under(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// The first name of each path that starts with `crate::`, also where the paths are grouped in braces.
fn imported_modules(code: &str) -> BTreeSet<String> {
    let name_at = |text: &str| text.trim_start().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect();
    let mut names = BTreeSet::new();
    for path in code.split("crate::").skip(1) {
        names.insert(name_at(path));
        let mut depth = 0;
        for (at, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) => break,
                (1, '{' | ',') => _ = names.insert(name_at(&path[at + 1..])),
                _ => {}
            }
        }
    }
    names
}

/// Takes away the modules that import no other, until only circles and the modules that lead to them are left.
fn entangled(mut imports: Imports) -> Vec<String> {
    let is_leaf = |imports: &Imports, module: &String| {
        imports[module].iter().all(|other| other == module || !imports.contains_key(other))
    };
    while let Some(leaf) = imports.keys().find(|module| is_leaf(&imports, module)).cloned() {
        imports.remove(&leaf);
    }
    imports.into_keys().collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    for folder in fs::read_dir(root.join("crates")).unwrap().map(|entry| entry.unwrap().path()).chain([root.into()]) {
        let modules = fs::read_dir(folder.join("src")).unwrap().map(|entry| entry.unwrap().path());
        let imports =
            modules.map(|path| (path.file_stem().unwrap().display().to_string(), imported_modules(&text_under(&path))));
        assert_eq!(entangled(imports.collect()), [""; 0], "in {}", folder.display());
    }
}

#[test]
fn a_circle_is_found() {
    let modules = [("a", "use crate::{c::{X, d}, b};"), ("b", "crate::a::f()"), ("c", ""), ("d", "use crate::c;")];
    assert_eq!(entangled(modules.map(|(name, code)| (name.into(), imported_modules(code))).into()), ["a", "b"]);
}
