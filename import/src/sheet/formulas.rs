//! Escapes a cell that a spreadsheet would run as a formula, with a leading `'`.

pub fn escape(cell: String) -> String {
    if needs_escape(&cell) { format!("'{cell}") } else { cell }
}

pub fn unescape(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| needs_escape(rest)).unwrap_or(cell)
}

/// A cell that only looks escaped is escaped too, so that it reads back the same.
fn needs_escape(cell: &str) -> bool {
    cell.trim_start_matches('\'').starts_with(['=', '+', '-', '@', '\t', '\r'])
}
