//! Scripts as editors save them, and what in one will not work here.

use neap_files::text_file;
use neap_spec::problem::Problem;
use neap_spec::slurm;

use crate::problems::problem;

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ksh", "zsh"];

/// Removes a byte order mark, and gives Unix line ends. Other bytes stay, since a shell needs no encoding.
pub fn normalise(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let bytes = text_file::decode_script(bytes)?;
    // A carriage return within a line is the script's own, as in a progress message.
    let line_end = if bytes.contains(&b'\n') { b'\n' } else { b'\r' };
    let lines = bytes.split(|&byte| byte == line_end).map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    Ok(lines.collect::<Vec<_>>().join(&b'\n'))
}

pub fn names_a_shell(script: &str) -> bool {
    let first_line = script.trim_start().lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
    first_line.split([' ', '\t', '/']).any(|word| SHELLS.contains(&word))
}

/// Finds the Slurm commands and variables that a script uses and neap does not provide.
pub fn unsupported_features(script: &str) -> Vec<Problem> {
    let mut known = slurm::all_names();
    let mut remarks = Vec::new();
    for (number, line) in (1..).zip(script.lines()).filter(|(_, line)| !line.trim_start().starts_with('#')) {
        for word in line.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_') {
            let advice = match word {
                "srun" => "neap has no srun. The script itself runs once on each node, so start the program directly"
                    .to_owned(),
                "scontrol" => "neap has no scontrol. Rank 0's node is in $MASTER_ADDR".to_owned(),
                _ if word.starts_with("SLURM_") => {
                    format!("{word} is not set; neap's docs/getting-started/from-slurm.md has what is")
                }
                _ => continue,
            };
            if !known.contains(&word) {
                known.push(word);
                remarks.push(problem(number, advice));
            }
        }
    }
    remarks
}
