//! What the driver's error numbers mean for a GPU.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    /// Nothing has failed.
    Information,
    /// The program that was running is at fault, or is the only casualty.
    OfTheJob,
    /// A reset or a reboot may cure it.
    Fatal,
    /// The card needs repair, so a reboot does not put it back in service.
    Lasting,
}

/// With a description. One that is not known takes no GPU out of service: most come from faulty programs.
pub fn judge(xid: u64) -> (Severity, String) {
    let (severity, meaning) = match xid {
        13 => (Severity::OfTheJob, "graphics engine exception"),
        31 => (Severity::OfTheJob, "memory page fault"),
        43 => (Severity::OfTheJob, "the program was stopped by a fault of its own"),
        45 => (Severity::OfTheJob, "clean-up after an earlier error"),
        68 => (Severity::OfTheJob, "video decoder exception"),
        94 => (Severity::OfTheJob, "contained memory error"),
        63 => (Severity::Information, "a memory row is to be remapped"),
        92 => (Severity::Information, "many corrected memory errors"),
        48 => (Severity::Fatal, "double-bit ECC error"),
        62 => (Severity::Fatal, "a micro-controller has halted"),
        74 => (Severity::Fatal, "NVLink error"),
        79 => (Severity::Fatal, "fallen off the bus"),
        95 => (Severity::Fatal, "uncontained memory error"),
        119 => (Severity::Fatal, "the GSP did not answer"),
        120 => (Severity::Fatal, "GSP error"),
        140 => (Severity::Fatal, "unrecovered ECC error"),
        143 => (Severity::Fatal, "it failed to initialise"),
        64 => (Severity::Lasting, "a memory row could not be remapped"),
        _ => return (Severity::OfTheJob, format!("XID {xid}")),
    };
    (severity, format!("XID {xid} ({meaning})"))
}
