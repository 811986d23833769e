//! Man pages, made from the commands' help.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;
use clap_mangen::Man;

pub fn write(top: Command, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}; name another folder", folder.display()))?;
    let mut top = top.disable_help_subcommand(true);
    top.build();
    let mut commands = vec![&top];
    while let Some(command) = commands.pop() {
        let man = Man::new(command.clone()).source(concat!("neap ", env!("CARGO_PKG_VERSION"))).manual("neap");
        let path = folder.join(man.get_filename());
        render(command, &man)
            .and_then(|page| fs::write(&path, page))
            .with_context(|| format!("cannot write {}; name another folder", path.display()))?;
        commands.extend(command.get_subcommands());
    }
    Ok(())
}

/// Renders section by section, since `Man::render` would join the example's lines.
fn render(command: &Command, man: &Man) -> io::Result<Vec<u8>> {
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    writeln!(page, ".SH EXAMPLE\n.nf")?;
    for line in help.trim_start_matches("Example:\n").lines() {
        writeln!(page, "\\&{}", verbatim(line.strip_prefix("  ").unwrap_or(line)))?;
    }
    writeln!(page, ".fi\n.SH \"SEE ALSO\"\n\\fBneap\\fR(1), and the manual in /usr/share/doc/neap")?;
    Ok(page)
}

/// Escapes a line for roff, so that text copied from the page works in a shell.
fn verbatim(line: &str) -> String {
    line.replace('\\', "\\e").replace('-', "\\-").replace('\'', "\\(aq").replace('~', "\\(ti").replace('`', "\\(ga")
}
