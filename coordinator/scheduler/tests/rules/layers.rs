//! Checks the scheduler's sources against the order of layers that `lib.rs` lists.

use std::fs;
use std::path::{Path, PathBuf};

fn source_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The modules in the numbered list at the top of `lib.rs`, lowest first.
fn layers() -> Vec<String> {
    let text = fs::read_to_string(source_root().join("lib.rs")).unwrap();
    let items = text.lines().filter_map(|line| line.strip_prefix("//! ")?.split_once(". `"));
    let numbered = items.filter(|(number, _)| number.parse::<u32>().is_ok());
    numbered.map(|(_, rest)| first_word(rest).to_owned()).collect()
}

struct Source {
    path: PathBuf,
    layer: String,
    /// How many modules deep it is: `super` repeated this often is the crate's root.
    depth: usize,
    /// The text without comments and unit tests.
    code: String,
}

fn sources_in(folder: &Path) -> Vec<Source> {
    let mut sources = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let relative = path.strip_prefix(source_root()).unwrap().to_owned();
        if path.is_dir() {
            sources.extend(sources_in(&path));
        } else if relative != Path::new("lib.rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|&line| line != "#[cfg(test)]");
            sources.push(Source {
                layer: first_word(relative.to_str().unwrap()).to_owned(),
                depth: relative.iter().filter(|&part| part != "mod.rs").count(),
                code: lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n"),
                path: relative,
            });
        }
    }
    sources
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap()
}

/// The first name of a path, or of each path in a group like `{a, b::{c, d}}`.
fn first_names(path: &str) -> Vec<&str> {
    let (mut names, mut depth) = (Vec::new(), 0);
    if !path.starts_with('{') {
        return vec![first_word(path)];
    }
    for (at, letter) in path.char_indices() {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        match (letter, depth) {
            (_, 0) => break,
            ('{' | ',', 1) => names.push(first_word(&path[at + 1..])),
            _ => {}
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

#[test]
fn a_module_uses_only_the_layers_listed_before_it() {
    let layers = layers();
    for Source { path, layer, depth, code } in sources_in(&source_root()) {
        let own = layers.iter().position(|each| *each == layer);
        let own = own.unwrap_or_else(|| panic!("add `{layer}` to the list of layers in lib.rs"));
        let code = code.replace(&"super::".repeat(depth), "crate::");
        for used in code.split("crate::").skip(1).flat_map(first_names) {
            let is_lower = layers[..=own].iter().any(|each| each == used);
            assert!(is_lower, "{} uses crate::{used}, which lib.rs does not list before `{layer}`", path.display());
        }
    }
}

/// A method can be called without an import, so one that is defined in a higher layer would escape the test above.
#[test]
fn a_types_methods_are_defined_in_its_own_layer() {
    let sources = sources_in(&source_root());
    for Source { path, layer, code, .. } in &sources {
        let headers = code.lines().filter(|line| line.starts_with("impl") && !line.contains(" for "));
        for name in headers.map(|line| first_word(line.split(' ').nth(1).unwrap())) {
            let defines_it = |source: &Source| {
                let after = |keyword| source.code.split(keyword).skip(1);
                source.layer == *layer && after("struct ").chain(after("enum ")).any(|rest| first_word(rest) == name)
            };
            assert!(sources.iter().any(defines_it), "{} adds methods to {name}; write functions", path.display());
        }
    }
}
