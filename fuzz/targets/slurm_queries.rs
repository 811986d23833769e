//! The formats, job ids and updates of Slurm's queries are refused, or take a bounded amount of memory.
#![no_main]
#![expect(dead_code, unused_imports, reason = "the modules are included whole, and only their parsers are called")]

#[path = "../../slurm/src/options/mod.rs"]
mod options;

#[path = "../../slurm/src/queries"]
mod queries {
    pub mod columns;
    pub mod dates;
    pub mod job_fields;
    pub mod jobs;
    pub mod nodes;
    pub mod references;
    pub mod states;
    pub mod steps;
    pub mod tres;
    pub mod users;

    pub mod sacct {
        pub mod fields;
        pub mod table;
    }
    pub mod scontrol {
        pub mod job_update;
        include!(concat!(env!("OUT_DIR"), "/scontrol.rs"));
    }
    pub mod sinfo {
        pub mod fields;
    }
    pub mod squeue {
        pub mod fields;
    }

    use neap_slurm::NO_QUEUE;
    use neap_slurm::variables::CLUSTER_NAME;
    const QOS: &str = "normal";
}

use jiff::Zoned;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use neap_slurm::{NO_QUEUE, getopt, hostlist, pattern, print, units, variables};
use queries::columns::{Fields, Format};
use queries::references::{Reference, References};
use queries::sacct::table::{Style, Table};
use queries::{sacct, scontrol, sinfo, squeue, states};

include!(concat!(env!("OUT_DIR"), "/dates.rs"));

/// A line is repeated for each job, so a short format must not make a huge one.
const MAX_LINE: usize = 4 << 20;

fn formats<T>(text: &str, fields: &Fields<T>) {
    for format in [Format::short(text, fields), Format::long(text, fields)].into_iter().flatten() {
        assert!(format.render(&[], true).len() < MAX_LINE);
    }
    let _ = fields.sort_keys(text);
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    formats(text, &squeue::fields::JOB);
    formats(text, &squeue::fields::STEP);
    formats(text, &sinfo::fields::FIELDS);
    if let Ok(table) = Table::<sacct::fields::Field>::new(text, Style::Aligned) {
        let mut lines = table.heading();
        table.add_line(&mut lines, |_| "été".to_owned());
        assert!(lines.len() < 3 * MAX_LINE);
    }
    write(&Zoned::default(), text);

    if let Ok(references) = References::parse([text]) {
        assert!(references.iter().flat_map(|each| &each.indices).map(|each| each.len()).sum::<usize>() <= 1 << 20);
        let names = references.to_fetch();
        assert_eq!(References::parse(&names).unwrap().to_fetch(), names);
    }
    let _ = states::parse(&Vec::from_iter(text.split(',').map(str::to_owned)));
    let pairs = text.lines().filter_map(|word| word.split_once('=')).map(|(key, value)| (key.to_lowercase(), value));
    let _ = scontrol::job_update::read(&Vec::from_iter(pairs));
});
