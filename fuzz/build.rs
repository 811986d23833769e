//! Copies private parsers out of their modules, which cannot be built without the rest of their crates.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

/// The file that a target includes, the source, and how the item starts.
const ITEMS: [(&str, &str, &str); 14] = [
    ("gateway.rs", "gateway/src/proxy/mod.rs", "fn has_parent_segment("),
    ("gateway.rs", "gateway/src/proxy/lookahead.rs", "fn model_in_json("),
    ("gateway.rs", "gateway/src/proxy/lookahead.rs", "fn model_in_form("),
    ("gateway.rs", "gateway/src/proxy/lookahead.rs", "struct ModelVisitor<"),
    ("gateway.rs", "gateway/src/proxy/lookahead.rs", "impl<'de> Visitor<'de> for ModelVisitor<"),
    ("cdi.rs", "agent/src/image/cdi.rs", "struct Specification "),
    ("cdi.rs", "agent/src/image/cdi.rs", "struct Edits "),
    ("cdi.rs", "agent/src/image/cdi.rs", "struct Mount "),
    ("cdi.rs", "agent/src/image/cdi.rs", "struct Hook "),
    ("cdi.rs", "agent/src/image/cdi.rs", "fn library_name("),
    ("lists.rs", "client/src/stream.rs", "struct ArrayParser "),
    ("lists.rs", "client/src/stream.rs", "impl ArrayParser "),
    ("dates.rs", "slurm/src/queries/dates.rs", "fn write("),
    ("scontrol.rs", "slurm/src/queries/scontrol/mod.rs", "fn find("),
];

fn main() {
    let mut copies: BTreeMap<&str, String> = BTreeMap::new();
    for (copy, file, start) in ITEMS {
        println!("cargo::rerun-if-changed=../{file}");
        let source = fs::read_to_string(Path::new("..").join(file)).unwrap();
        let lines: Vec<&str> = source.lines().collect();
        let missing = || panic!("{file} has no `{start}`; correct ITEMS in fuzz/build.rs");
        let first = lines.iter().position(|line| line.starts_with(start)).unwrap_or_else(missing);
        let attributes = lines[..first].iter().rev().take_while(|line| line.starts_with("#[")).count();
        let item = &lines[first - attributes..];
        let last = item.iter().position(|line| *line == "}" || !line.starts_with(' ') && line.ends_with(';'));
        *copies.entry(copy).or_default() += &(item[..=last.unwrap_or_else(missing)].join("\n") + "\n");
    }
    for (copy, text) in copies {
        fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join(copy), text).unwrap();
    }
}
