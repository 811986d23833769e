//! The lines of a dump: `User - 'alice':DefaultAccount='ml':GrpTRES=gres/gpu:a100=4`.

use neap_spec::ids::check_label;

use crate::problems::excerpt;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Cluster,
    Parent,
    Account,
    User,
    Qos,
}

pub struct Entry {
    pub kind: Kind,
    pub name: String,
    /// Keys are as written. Values are in lower case, as Slurm stores everything but a user's name.
    pub options: Vec<(String, String)>,
}

/// The numbered lines that are neither blank nor comments. A backslash at the end continues a line.
pub fn statements(text: &str) -> impl Iterator<Item = (usize, String)> {
    let mut lines = (1..).zip(text.lines().map(str::trim));
    std::iter::from_fn(move || {
        let (number, first) = lines.find(|(_, line)| !line.is_empty() && !line.starts_with('#'))?;
        let mut statement = first.to_owned();
        while statement.ends_with('\\') {
            statement.pop();
            statement.extend(lines.next().map(|(_, line)| line));
        }
        Some((number, statement))
    })
}

/// The kind of a line, and what follows the dash.
pub fn split_kind(line: &str) -> Option<(Kind, &str)> {
    let (title, rest) = line.split_once('-').filter(|(title, _)| title.ends_with(char::is_whitespace))?;
    let kind = match &*title.trim().to_ascii_lowercase() {
        "cluster" | "machine" => Kind::Cluster,
        "parent" => Kind::Parent,
        "account" | "project" => Kind::Account,
        "user" => Kind::User,
        "qos" => Kind::Qos,
        _ => return None,
    };
    Some((kind, rest))
}

pub fn parse(line: &str) -> Result<Entry, String> {
    let remedy = "start it with Cluster, Parent, Account, User or QOS and \" - \", or with #";
    let (kind, mut rest) =
        split_kind(line).ok_or_else(|| format!("{} is no line of a dump; {remedy}", excerpt(line)))?;
    let name = take_value(&mut rest)?;
    let name = if kind == Kind::User { name.to_owned() } else { name.to_lowercase() };
    check_label("the name", &name)?;
    let mut options = Vec::new();
    loop {
        rest = rest.trim_start_matches(|each: char| each == ':' || each.is_whitespace());
        if rest.is_empty() || rest.starts_with('#') {
            return Ok(Entry { kind, name, options });
        }
        let option = rest.split_once('=').filter(|(key, _)| !key.contains([':', '#']));
        let (key, after) = option.ok_or_else(|| format!("{} is no option; write it as Key=value", excerpt(rest)))?;
        rest = after;
        options.push((key.trim().to_owned(), take_value(&mut rest)?.to_lowercase()));
    }
}

/// Removes one value from the start of `rest`, and returns it.
fn take_value<'a>(rest: &mut &'a str) -> Result<&'a str, String> {
    let text = rest.trim_start();
    if let Some(quote) = text.chars().next().filter(|first| ['\'', '"'].contains(first)) {
        // sacctmgr does not escape the apostrophe in 'Bob's lab', so a quote closes only where a value can end.
        let closes = |&end: &usize| text[end + 1..].trim_start().chars().next().is_none_or(|next| ":#".contains(next));
        let end = text.match_indices(quote).skip(1).map(|(end, _)| end).find(closes);
        let end = end.ok_or_else(|| format!("the quote in {} does not close; add a {quote}", excerpt(text)))?;
        *rest = &text[end + 1..];
        return Ok(text[1..end].trim());
    }
    // A colon ends the value, except within `gres/gpu:a100=4` and `1-00:00:00`.
    let mut in_typed_name = false;
    let ends = |&(offset, each): &(usize, char)| {
        let is_inside_value =
            in_typed_name || text[offset + each.len_utf8()..].starts_with(|next: char| next.is_ascii_digit());
        in_typed_name = each == '/' || in_typed_name && !"=,:".contains(each);
        each == '#' || each == ':' && !is_inside_value
    };
    let (value, after) = text.split_at(text.char_indices().find(ends).map_or(text.len(), |(end, _)| end));
    *rest = after;
    if value.contains(['‘', '’', '“', '”']) || value.ends_with(['\'', '"']) {
        return Err(format!("{} has a curly or stray quote; put it in straight quotes", excerpt(value)));
    }
    Ok(value.trim())
}
