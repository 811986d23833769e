//! `--output`, `--error` and `--input`: where each task's streams go.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use neap_client::console::{InputReader, has_stdin, terminal};
use neap_protocol::step::stream::{Input, Process};
use neap_spec::text::OsText;

use crate::options::Options;
use crate::pattern::{self, Names};
use crate::print;

const NOWHERE: &str = "/dev/null";

#[derive(Clone, Copy, PartialEq)]
enum Mode<'a> {
    /// Every task's stream is `srun`'s own.
    All,
    None,
    /// Only this task's is.
    Task(u32),
    /// One file, which `srun` opens.
    Shared(&'a OsStr),
    /// A file for each task or node.
    Each(&'a OsStr),
}

impl<'a> Mode<'a> {
    fn of(options: &'a Options, name: &str, tasks: u32) -> Result<Option<Self>> {
        options.parsed(name, |text| {
            let file = options.value(name).unwrap_or_default();
            Ok(match (&*text.to_lowercase(), text.parse()) {
                ("all" | "-", _) => Self::All,
                ("none" | NOWHERE, _) => Self::None,
                (_, Ok(task)) if task < tasks => Self::Task(task),
                _ if pattern::is_per_task(file) => Self::Each(file),
                _ => Self::Shared(file),
            })
        })
    }
}

pub struct Streams<'a> {
    input: Mode<'a>,
    /// Standard output and standard error.
    outputs: [Mode<'a>; 2],
    has_terminal: bool,
    /// Whether output must pass through `srun`, for labels or from a terminal. It then opens every file.
    is_relayed: bool,
    pub truncates: bool,
    directory: PathBuf,
    opened: BTreeMap<PathBuf, Arc<File>>,
    /// The files that `srun` writes in place of its own two streams, for each task.
    pub files: BTreeMap<u32, [Option<Arc<File>>; 2]>,
}

impl<'a> Streams<'a> {
    /// `directory` is the tasks'.
    pub fn new(options: &'a Options, tasks: u32, directory: PathBuf) -> Result<Self> {
        let output = Mode::of(options, "output", tasks)?.unwrap_or(Mode::All);
        let error = Mode::of(options, "error", tasks)?.unwrap_or(output);
        let input = Mode::of(options, "input", tasks)?.unwrap_or(if has_stdin() { Mode::All } else { Mode::None });
        let has_terminal = options.has("pty") && std::io::stdin().is_terminal();
        options.parsed("pty", |descriptor| {
            ensure!(descriptor.is_empty(), "only the terminal of standard input can be used; leave the value out");
            Ok(())
        })?;
        if has_terminal {
            for name in ["input", "output", "error", "label"] {
                options.refuse(name, "with --pty, the first task's streams are the terminal; remove one of the two")?;
            }
        } else if options.has("pty") {
            print::note("--pty changes nothing: standard input is not a terminal");
        }
        Ok(Self {
            input,
            outputs: if has_terminal { [Mode::None; 2] } else { [output, error] },
            has_terminal,
            is_relayed: options.has("label") || options.has("unbuffered"),
            truncates: options.truncates()?.unwrap_or(true),
            directory,
            opened: BTreeMap::new(),
            files: BTreeMap::new(),
        })
    }

    /// Returns what `srun` reads for the tasks.
    pub fn reader(&self, names: &Names) -> Result<InputReader> {
        let Mode::Shared(file) = self.input else { return Ok(InputReader::default()) };
        let path = pattern::expand(file, names);
        let file = File::open(&path).with_context(|| format!("--input: cannot read {}", path.display()))?;
        Ok(InputReader::new(file))
    }

    /// Sets the streams of the task that `names` describes.
    pub fn connect(&mut self, process: &mut Process, names: &Names) -> Result<()> {
        if self.has_terminal && names.task == 0 {
            process.terminal = Some(terminal::window());
            return Ok(());
        }
        process.input = match self.input {
            _ if self.has_terminal => Input::None,
            Mode::All | Mode::Shared(_) => Input::Client,
            Mode::Task(task) if task == names.task => Input::Client,
            Mode::None | Mode::Task(_) => Input::None,
            Mode::Each(file) => Input::File(pattern::expand(file, names).into()),
        };
        let on_node = self.outputs.map(|mode| match mode {
            Mode::Task(task) if task == names.task => None,
            Mode::None | Mode::Task(_) => Some(OsText::from(NOWHERE)),
            Mode::Each(file) if !self.is_relayed => Some(pattern::expand(file, names).into()),
            _ => None,
        });
        match on_node {
            // A node that writes standard output takes standard error too.
            [Some(output), Some(error)] => {
                (process.error, process.output) = ((error != output).then_some(error), Some(output));
            }
            [_, error] => {
                let own_error = if error.is_none() { self.open(self.outputs[1], names)? } else { None };
                let own_output = self.open(self.outputs[0], names)?;
                self.files.insert(names.task, [own_output, own_error]);
                process.error = error;
            }
        }
        Ok(())
    }

    fn open(&mut self, mode: Mode, names: &Names) -> Result<Option<Arc<File>>> {
        let path: PathBuf = match mode {
            Mode::All => return Ok(None),
            Mode::Task(task) if task == names.task => return Ok(None),
            Mode::None | Mode::Task(_) => NOWHERE.into(),
            Mode::Shared(file) => pattern::expand(file, names).into(),
            Mode::Each(file) => self.directory.join(pattern::expand(file, names)),
        };
        if !self.opened.contains_key(&path) {
            let opened = File::options().create(true).append(true).open(&path).and_then(|file| {
                if self.truncates && file.metadata()?.is_file() {
                    file.set_len(0)?;
                }
                Ok(file)
            });
            let advice =
                || format!("cannot write to {}; name a file in a folder that you can write to", path.display());
            self.opened.insert(path.clone(), Arc::new(opened.with_context(advice)?));
        }
        Ok(self.opened.get(&path).cloned())
    }
}
