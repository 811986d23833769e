//! Checks the links between pages, and the pages that the source names.

use std::fs;
use std::path::{Path, PathBuf};

use super::{SOURCE, read};

/// Build output, and stored formats, which never change.
const SKIPPED_FOLDERS: [&str; 4] = [".git", "target", "node_modules", "formats"];

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let kind = entry.file_type().unwrap();
        if kind.is_file() {
            files.push(entry.path());
        } else if kind.is_dir() && !SKIPPED_FOLDERS.iter().any(|name| entry.file_name() == *name) {
            files.extend(files_under(&entry.path()));
        }
    }
    files
}

fn is_page(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}

fn pages_of_the_manual() -> Vec<PathBuf> {
    files_under(&Path::new(SOURCE).join("docs")).into_iter().filter(|path| is_page(path)).collect()
}

/// A page's text, without its fenced code blocks.
fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.chars().filter(|each| each.is_alphanumeric() || "-_".contains(*each)).collect()
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

/// Each link within the repository, as a file and an anchor, which may be empty.
fn links(page: &Path) -> Vec<(PathBuf, String)> {
    let text = prose(page);
    let targets = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
    let resolve = |target: &str| {
        let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
        (if file.is_empty() { page.to_owned() } else { page.parent().unwrap().join(file) }, anchor.to_owned())
    };
    targets.filter(|target| !target.contains("://")).map(resolve).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_that_exist() {
    let mut pages = pages_of_the_manual();
    pages.extend(["README.md", "CHANGELOG.md"].map(|name| Path::new(SOURCE).join(name)));
    let mut broken = Vec::new();
    for page in pages {
        for (file, anchor) in links(&page) {
            if !file.exists() || !(anchor.is_empty() || anchors(&file).contains(&anchor)) {
                broken.push(format!("{} links to {}#{anchor}", page.display(), file.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_index_lists_every_page() {
    let index = Path::new(SOURCE).join("docs/README.md");
    let listed: Vec<_> = links(&index).into_iter().map(|(file, _)| file).collect();
    let mut unlisted = pages_of_the_manual();
    unlisted.retain(|page| *page != index && !listed.contains(page));
    assert!(unlisted.is_empty(), "{unlisted:#?}");
}

#[test]
fn every_page_that_a_message_comment_or_script_names_exists() {
    let mut named = Vec::new();
    for file in files_under(Path::new(SOURCE)).into_iter().filter(|path| !is_page(path)) {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        for rest in text.split("docs/").skip(1) {
            let path = rest.split(|each: char| !each.is_alphanumeric() && !"/-_.".contains(each)).next().unwrap();
            named.push((Path::new(SOURCE).join("docs").join(path.trim_end_matches('.')), file.clone()));
        }
    }
    named.retain(|(page, _)| is_page(page));
    assert!(!named.is_empty(), "the search found no page at all");
    named.retain(|(page, _)| !page.exists());
    assert!(named.is_empty(), "these pages are missing, and named in these files: {named:#?}");
}
