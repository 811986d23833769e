//! Links release builds with `code-order.ld`, if the linker accepts it. gold and mold do not, which only costs some
//! memory.

use std::env::var;
use std::error::Error;
use std::process::Command;

const SCRIPT: &str = "cli/code-order.ld";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SCRIPT}");
    let argument = format!("-T{}/{SCRIPT}", var("CARGO_MANIFEST_DIR")?);
    if var("PROFILE")? == "release" && links_with(&argument)? {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    Ok(())
}

fn links_with(argument: &str) -> Result<bool, Box<dyn Error>> {
    let folder = var("OUT_DIR")?;
    let source = format!("{folder}/probe.rs");
    std::fs::write(&source, "fn main() {}")?;
    let mut rustc = Command::new(var("RUSTC")?);
    rustc.args([&source, "--out-dir", &folder, "--target", &var("TARGET")?, &format!("-Clink-arg={argument}")]);
    rustc.args(var("CARGO_ENCODED_RUSTFLAGS")?.split('\x1f').filter(|flag| !flag.is_empty()));
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    Ok(rustc.output()?.status.success())
}
