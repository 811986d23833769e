//! Copies the gateway's private parsers out of their modules, which cannot be built without the rest of the gateway.

use std::path::Path;
use std::{env, fs};

const ITEMS: [(&str, &str); 5] = [
    ("mod.rs", "fn has_parent_segment("),
    ("lookahead.rs", "fn model_in_json("),
    ("lookahead.rs", "fn model_in_form("),
    ("lookahead.rs", "struct ModelVisitor<"),
    ("lookahead.rs", "impl<'de> Visitor<'de> for ModelVisitor<"),
];

fn main() {
    let folder = Path::new("../gateway/src/proxy");
    println!("cargo::rerun-if-changed={}", folder.display());
    let mut copied = String::new();
    for (file, start) in ITEMS {
        let source = fs::read_to_string(folder.join(file)).unwrap();
        let lines = source.lines().skip_while(|line| !line.starts_with(start));
        let item: Vec<&str> = lines.collect();
        let last = item.iter().position(|line| *line == "}" || !line.starts_with(' ') && line.ends_with(';'));
        let last = last.unwrap_or_else(|| panic!("{file} has no `{start}`; correct ITEMS in fuzz/build.rs"));
        copied += &(item[..=last].join("\n") + "\n");
    }
    fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join("gateway.rs"), copied).unwrap();
}
