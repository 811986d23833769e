//! `--multi-prog`: a file that gives each task its own command.

use anyhow::{Context, Result, bail, ensure};

/// A line of the file: ranges of tasks, or `None` for all that are left, and what they run.
struct Line {
    ranges: Option<Vec<(u32, u32)>>,
    command: String,
}

pub struct Programs(Vec<Line>);

impl Programs {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.replace("\\\n", "");
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let parse = |line: &str| {
            let (tasks, command) = line.split_once(char::is_whitespace)?;
            let range = |range: &str| {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                Some((first.parse().ok()?, last.parse().ok()?)).filter(|(first, last)| first <= last)
            };
            let ranges = if tasks == "*" { None } else { Some(tasks.split(',').map(range).collect::<Option<_>>()?) };
            Some(Line { ranges, command: command.to_owned() })
        };
        let advice = |line| format!("\"{line:.60}\" is not tasks and a command; write it like `0,2-3 program %t`");
        lines.map(|line| parse(line).with_context(|| advice(line))).collect::<Result<_>>().map(Self)
    }

    /// The number of tasks that the file names, unless it has a line for any task.
    pub fn tasks(&self) -> Option<u32> {
        let ranges: Option<Vec<_>> = self.0.iter().map(|line| line.ranges.as_ref()).collect();
        ranges?.into_iter().flatten().map(|(_, last)| last.saturating_add(1)).max()
    }

    /// Returns the command of each of `tasks` tasks.
    pub fn commands(&self, tasks: u32) -> Result<Vec<Vec<String>>> {
        let mut commands = vec![None; tasks as usize];
        for Line { ranges, command } in &self.0 {
            let named = ranges.clone().unwrap_or(vec![(0, tasks - 1)]);
            for (offset, task) in named.into_iter().flat_map(|(first, last)| first..=last).enumerate() {
                match commands.get_mut(task as usize) {
                    None => bail!("the file names task {task}, and the step has {tasks} tasks; raise --ntasks"),
                    Some(Some(_)) => ensure!(ranges.is_none(), "the file names task {task} twice; remove one"),
                    Some(free) => *free = Some(words(command, task, offset)?),
                }
            }
        }
        let missing = |task| format!("the file has no program for task {task}; add a line for it, or for *");
        commands.into_iter().enumerate().map(|(task, command)| command.with_context(|| missing(task))).collect()
    }
}

/// Splits a command at white space, and fills in `%t` and `%o`. Single quotes and a backslash keep text as it is.
fn words(command: &str, task: u32, offset: usize) -> Result<Vec<String>> {
    let (mut letters, mut words, mut is_quoted) = (command.chars().peekable(), Vec::new(), false);
    let mut word: Option<String> = None;
    while let Some(letter) = letters.next() {
        if letter.is_whitespace() && !is_quoted {
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        match letter {
            '\'' => is_quoted = !is_quoted,
            _ if is_quoted => word.push(letter),
            '\\' => word.extend(letters.next()),
            '%' if letters.next_if_eq(&'t').is_some() => *word += &task.to_string(),
            '%' if letters.next_if_eq(&'o').is_some() => *word += &offset.to_string(),
            _ => word.push(letter),
        }
    }
    ensure!(!is_quoted, "a quote in \"{command:.60}\" is not closed");
    words.extend(word);
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_gets_its_line() {
        let programs = Programs::parse("# a comment\n3,0-1  a %t.%o '%t b'\n* c \\\n d\n").unwrap();
        let commands: Vec<_> = programs.commands(4).unwrap().iter().map(|words| words.join("|")).collect();
        assert_eq!(commands, ["a|0.1|%t b", "a|1.2|%t b", "c|d", "a|3.0|%t b"]);
        assert_eq!((programs.tasks(), Programs::parse("0-2 a").unwrap().tasks()), (None, Some(3)));
    }

    #[test]
    fn a_file_must_name_each_task_once() {
        for text in ["0 a", "0-1 a\n1 b", "0-4000000000 a", "1-0 a", "0-1", "* 'a", ""] {
            assert!(Programs::parse(text).and_then(|programs| programs.commands(2)).is_err(), "{text}");
        }
    }
}
