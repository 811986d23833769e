//! The filter that lets a cgroup open only some devices. In cgroup v2 that is a BPF program.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::libc;

const MAX_CACHED: usize = 32;
const DRIVERS_KEPT_FOR: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    is_block: bool,
    major: u32,
    /// `None` is any.
    minor: Option<u32>,
}

/// As cgroup v1 takes it.
impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let minor = self.minor.map_or("*".to_owned(), |minor| minor.to_string());
        write!(formatter, "{} {}:{minor}", if self.is_block { 'b' } else { 'c' }, self.major)
    }
}

pub fn has_uvm_module() -> bool {
    Path::new("/sys/module/nvidia_uvm").exists()
}

fn resolve_one(name: &str, drivers: &str) -> Vec<Device> {
    let (of_characters, of_blocks) = drivers.split_once("Block devices:").unwrap_or_default();
    for (kind, is_block, drivers) in [("char", false, of_characters), ("block", true, of_blocks)] {
        let after = |start: &str, end: char| name.strip_prefix(start)?.strip_prefix(kind)?.strip_prefix(end);
        if let Some(pattern) = after("", '-').and_then(|pattern| glob::Pattern::new(pattern).ok()) {
            let all = drivers.lines().filter_map(|line| line.trim_start().split_once(' '));
            let majors = all.filter(|(_, driver)| pattern.matches(driver)).filter_map(|(major, _)| major.parse().ok());
            return majors.map(|major| Device { is_block, major, minor: None }).collect();
        }
        if let Some((Ok(major), Ok(minor))) =
            after("/dev/", '/').and_then(|numbers| numbers.split_once(':')).map(|pair| (pair.0.parse(), pair.1.parse()))
        {
            return vec![Device { is_block, major, minor: Some(minor) }];
        }
    }
    let file = fs::metadata(name).ok().filter(|it| it.file_type().is_char_device() || it.file_type().is_block_device());
    let device = |file: fs::Metadata| Device {
        is_block: file.file_type().is_block_device(),
        major: libc::major(file.rdev()),
        minor: Some(libc::minor(file.rdev())),
    };
    file.map(device).into_iter().collect()
}

/// What takes far longer than attaching a filter, and seldom changes.
#[derive(Default)]
pub struct FilterCache {
    programs: RefCell<BTreeMap<Vec<Device>, OwnedFd>>,
    drivers: RefCell<Option<Drivers>>,
}

struct Drivers {
    /// The text of `/proc/devices`.
    list: String,
    read_at: Instant,
    /// Whether they included NVIDIA's for unified memory, which is often loaded just before a task.
    had_uvm: bool,
}

impl FilterCache {
    /// Finds the devices that have these names, which are as systemd's `DeviceAllow` takes them. Missing ones are left out.
    pub fn resolve(&self, names: &[String]) -> Vec<Device> {
        let (mut drivers, had_uvm) = (self.drivers.borrow_mut(), has_uvm_module());
        drivers.take_if(|known| known.had_uvm != had_uvm || known.read_at.elapsed() > DRIVERS_KEPT_FOR);
        let list = || fs::read_to_string("/proc/devices").unwrap_or_default();
        let drivers = drivers.get_or_insert_with(|| Drivers { list: list(), read_at: Instant::now(), had_uvm });
        names.iter().flat_map(|name| resolve_one(name, &drivers.list)).collect()
    }

    pub fn attach(&self, devices: &[Device], cgroup: &File) -> io::Result<()> {
        const ATTACH: i32 = 8;
        const TO_DEVICES: u32 = 6;
        const BESIDE_OTHERS: u32 = 2;
        let mut loaded = self.programs.borrow_mut();
        if !loaded.contains_key(devices) {
            if loaded.len() >= MAX_CACHED {
                loaded.clear();
            }
            loaded.insert(devices.to_vec(), load(&compile(devices))?);
        }
        let [cgroup, program] = [cgroup.as_raw_fd(), loaded[devices].as_raw_fd()].map(i32::cast_unsigned);
        bpf(ATTACH, &[cgroup, program, TO_DEVICES, BESIDE_OTHERS]).map(drop)
    }
}

/// The kernel's `bpf_insn`.
#[repr(C)]
struct Instruction {
    operation: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

/// The program gets the kind, the major and the minor as three 32-bit numbers at register 1, and returns 1 to allow.
fn compile(devices: &[Device]) -> Vec<Instruction> {
    const LOAD_32: u8 = 0x61;
    const AND: u8 = 0x57;
    const SKIP_UNLESS_EQUAL: u8 = 0x55;
    const SET: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    let instruction = |operation, [to, from]: [u8; 2], offset, value| {
        let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        Instruction { operation, registers, offset, value }
    };
    let finish = |verdict| [instruction(SET, [0, 0], 0, verdict), instruction(EXIT, [0, 0], 0, 0)];
    let mut program = Vec::from([(2, 0), (3, 4), (4, 8)].map(|(to, at)| instruction(LOAD_32, [to, 1], at, 0)));
    // The upper half of the kind says whether it is a read or a write.
    program.push(instruction(AND, [2, 0], 0, 0xffff));
    for device in devices {
        let wanted =
            Vec::from_iter([if device.is_block { 1 } else { 2 }, device.major].into_iter().chain(device.minor));
        for (done, &value) in wanted.iter().enumerate() {
            let rest = (wanted.len() - done + 1) as i16;
            program.push(instruction(SKIP_UNLESS_EQUAL, [2 + done as u8, 0], rest, value.cast_signed()));
        }
        program.extend(finish(1));
    }
    program.extend(finish(0));
    program
}

fn load(program: &[Instruction]) -> io::Result<OwnedFd> {
    const LOAD: i32 = 5;
    const FOR_DEVICES: u32 = 15;
    #[repr(C)]
    struct Request {
        kind: u32,
        length: u32,
        instructions: u64,
        licence: u64,
    }
    let (instructions, licence) = (program.as_ptr() as u64, c"Dual MIT/GPL".as_ptr() as u64);
    let descriptor = bpf(LOAD, &Request { kind: FOR_DEVICES, length: program.len() as u32, instructions, licence })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

fn bpf<T>(command: i32, request: &T) -> io::Result<i32> {
    // SAFETY: both commands only read the request and what it points to, all of which outlives the call.
    match unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(request), size_of::<T>()) } {
        -1 => Err(io::Error::other(format!("the kernel refused a device filter: {}", io::Error::last_os_error()))),
        result => Ok(result as i32),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_named_by_path_number_or_driver() {
        let drivers =
            "Character devices:\n  1 mem\n136 pts\n234 nvidia-uvm\n235 nvidia-caps\n\nBlock devices:\n  7 loop\n";
        for (name, wanted) in [
            ("/dev/null", "c 1:3"),
            ("/dev/char/195:255", "c 195:255"),
            ("/dev/block/8:0", "b 8:0"),
            ("char-pts", "c 136:*"),
            ("char-nvidia-*", "c 234:*, c 235:*"),
            ("block-loop", "b 7:*"),
            ("char-loop", ""),
            ("/dev", ""),
            ("/dev/no-such-device", ""),
        ] {
            let found: Vec<String> = resolve_one(name, drivers).iter().map(Device::to_string).collect();
            assert_eq!(found.join(", "), wanted, "{name}");
        }
    }
}
