//! The severity of the driver's error codes (XIDs), following the immediate actions in NVIDIA's catalogue.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    /// Nothing has failed.
    Information,
    /// The program that was running is at fault, or is the only casualty.
    JobError,
    /// Fatal if the driver then asks for a reset or a reboot, and otherwise the job's.
    Conditional,
    /// A reset or a reboot may cure it.
    Fatal,
    /// The card needs repair, so a reboot does not put it back in service.
    Lasting,
}

/// Returns an XID's severity and description. An unknown XID is blamed on the job, since most come from faulty
/// programs.
pub fn classify(xid: u64, reports_recovery_action: bool) -> (Severity, String) {
    let conditional_or = |otherwise| if reports_recovery_action { Severity::Conditional } else { otherwise };
    let (severity, meaning) = match xid {
        13 => (Severity::JobError, "graphics engine exception"),
        31 => (Severity::JobError, "memory page fault"),
        43 => (Severity::JobError, "the program was stopped by a fault of its own"),
        45 => (Severity::JobError, "clean-up after an earlier error"),
        68 => (Severity::JobError, "video decoder exception"),
        94 => (Severity::JobError, "contained memory error"),
        63 => (Severity::Information, "a memory row is to be remapped"),
        92 => (Severity::Information, "many corrected memory errors"),
        // XID 154 is also raised when an action is no longer needed.
        154 if reports_recovery_action => (Severity::Information, "its recovery action has changed"),
        154 => (Severity::Fatal, "the driver asks for a reset or a reboot; see `dmesg`"),
        // The catalogue asks for a reset, but NVIDIA's device plugin blames the program. If it were fatal, one job
        // could take out GPU after GPU.
        109 => (conditional_or(Severity::JobError), "context switch timeout"),
        // About half of their subtypes are harmless, and NVML does not report the subtype.
        144..=149 => (conditional_or(Severity::Fatal), "NVLink error"),
        46 => (Severity::Fatal, "it has stopped processing"),
        48 => (Severity::Fatal, "double-bit ECC error"),
        54 => (Severity::Fatal, "auxiliary power is not connected"),
        62 => (Severity::Fatal, "a micro-controller has halted"),
        74 | 150 | 155 => (Severity::Fatal, "NVLink error"),
        79 => (Severity::Fatal, "fallen off the bus"),
        95 => (Severity::Fatal, "uncontained memory error"),
        110 => (Severity::Fatal, "security fault"),
        119 => (Severity::Fatal, "the GSP did not answer"),
        120 => (Severity::Fatal, "GSP error"),
        136 => (Severity::Fatal, "a link failed to train"),
        140 => (Severity::Fatal, "unrecovered ECC error"),
        143 => (Severity::Fatal, "it failed to initialise"),
        151 => (Severity::Fatal, "key rotation error"),
        156 => (Severity::Fatal, "a part of it is to be retired"),
        158 => (Severity::Fatal, "fatal timeout"),
        64 => (Severity::Lasting, "a memory row could not be remapped"),
        _ => return (Severity::JobError, format!("XID {xid}")),
    };
    (severity, format!("XID {xid} ({meaning})"))
}
