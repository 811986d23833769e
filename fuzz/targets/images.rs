//! An image's configuration cannot replace a chosen variable or the user's home, and a CDI file is read or refused.
#![no_main]
#![expect(dead_code, reason = "the modules are included whole, and only their parsers are called")]

#[path = "../../agent/src/image/environment.rs"]
mod environment;

mod cdi {
    pub const LIBRARIES: &str = "/driver";
}

mod own_tools {
    pub const COMMANDS: &str = "/commands";
}

use std::path::{Path, PathBuf};

use environment::Image;
use neap_spec::environment::value_of;
use serde::Deserialize;

include!(concat!(env!("OUT_DIR"), "/cdi.rs"));

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(specification) = serde_norway::from_str::<Specification>(text) {
        for Mount { host_path, .. } in &specification.container_edits.mounts {
            assert!(library_name(host_path).is_none_or(|name| name.ends_with(".so") && !name.contains('/')));
        }
    }
    let Ok(config) = serde_json::from_str(text) else { return };
    let image = Image {
        reference: "a".into(),
        digest: "b".into(),
        config,
        workdir: None,
        directory: "/".into(),
        shell: "/bin/sh".into(),
        has_driver: true,
        commands: "/slurm".into(),
    };
    for command in [vec![], vec!["-x".into()], vec!["x".into()]] {
        let Ok(entry) = image.entry(&command, false) else { continue };
        assert!(!entry.command.is_empty() && entry.command.ends_with(&command));
        let own = vec![("HOME".into(), "/home".into()), ("A".into(), "a".into())];
        let variables = image.variables(own.clone(), |name| name.0 == b"A", &entry);
        assert!(image.is_source_of(&variables));
        assert!(own.iter().all(|(name, value)| value_of(&variables, name) == Some(value)));
    }
});
