//! Formats from before the first release are refused by name, and are never taken for damage.

use std::fs;

use bytes::Bytes;
use rmpv::Value;

use crate::cluster::assert_fails;
use crate::site::Site;

const CAUSE: &str = "before the first release";

fn encode(fields: &[(&str, Value)]) -> Vec<u8> {
    let (map, mut bytes) = (fields.iter().map(|(key, value)| ((*key).into(), value.clone())).collect(), Vec::new());
    rmpv::encode::write_value(&mut bytes, &Value::Map(map)).unwrap();
    bytes
}

fn with_checksum(fields: &[(&str, Value)]) -> Vec<u8> {
    let mut bytes = encode(&[fields, &[("checksum", u32::MAX.into())]].concat());
    let (body, checksum) = bytes.split_last_chunk_mut().unwrap();
    *checksum = crc32fast::hash(body).to_be_bytes();
    bytes
}

#[test]
fn a_journal_is_refused_even_by_a_restore() {
    let (format_1, format_5) = (encode(&[("format", 1.into())]), with_checksum(&[("format", 5.into())]));
    // A journal that starts after entry 1 has been purged.
    for (sequence, entry, format) in
        [(1, &format_1, "format 1"), (1, &format_5, "format 5"), (9, &format_5, "format 5")]
    {
        let mut site = Site::new(1, "");
        site.replace_entries([(sequence, Bytes::from(entry.clone()))].into());
        site.start("c1");
        site.expect_stop("c1", &[&format!("entry {sequence}"), format, CAUSE]);
        assert_fails(site.attempt("restore --as-is --config c1.toml"), 1, &[format, CAUSE]);
    }
}

#[test]
fn a_backup_of_a_snapshot_is_refused() {
    let site = Site::new(1, "");
    let snapshot = Value::Binary(with_checksum(&[("format", 5.into())]));
    let fields =
        [("format", 1.into()), ("taken_at", 0.into()), ("snapshot", snapshot), ("archive", Value::Array(Vec::new()))];
    fs::write(site.path("saved"), with_checksum(&fields)).unwrap();
    assert_fails(site.attempt("restore saved --config c1.toml"), 1, &["format 5", CAUSE]);
}

#[test]
fn an_agents_record_of_a_task_is_refused() {
    let mut site = Site::new(1, "");
    fs::create_dir_all(site.path("n1/tasks")).unwrap();
    fs::write(site.path("n1/tasks/7.task"), encode(&[("format", 1.into())])).unwrap();
    site.start("n1");
    site.expect_stop("n1", &["cannot adopt task 7", "format 1", CAUSE]);
}
