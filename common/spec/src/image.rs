//! Container images: how they are named, and what is mounted in them.

use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

// For the digests that the scheduler pins. Only this crate may implement the trait for a type of `std`.
crate::shared_default!(std::collections::BTreeMap<u32, String>);

const MAX_REFERENCE_LENGTH: usize = 4096;
const MAX_MOUNTS: usize = 256;
const ARCHIVE_ENDINGS: [&str; 3] = [".tar", ".tar.gz", ".tgz"];
/// The folders that neap fills itself.
const RESERVED: [&str; 2] = ["/proc", "/.neap"];

/// An image, with what is to be seen in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ImageOptions {
    pub reference: String,
    pub mounts: Vec<String>,
    pub workdir: Option<String>,
}

impl ImageOptions {
    pub fn check(&self) -> Result<(), String> {
        self.reference.parse::<Reference>()?;
        if self.mounts.len() > MAX_MOUNTS {
            return Err(format!("--mount takes up to {MAX_MOUNTS} folders; mount one that has the others in it"));
        }
        self.mounts.iter().try_for_each(|mount| mount.parse::<Mount>().map(drop))?;
        match &self.workdir {
            Some(folder) if !folder.starts_with('/') || folder.contains('\0') => {
                Err(format!("--image-workdir takes a path from /, not {folder:?}"))
            }
            _ => Ok(()),
        }
    }
}

/// Where an image comes from. A relative path starts from the job's working folder.
#[derive(Clone, Debug, PartialEq)]
pub enum Reference {
    Registry {
        repository: String,
        tag: Option<String>,
        digest: Option<String>,
    },
    /// A folder in OCI's layout. The tag may be left out if it has only one image.
    Layout {
        folder: String,
        tag: Option<String>,
    },
    /// A file from `docker save`.
    Archive(String),
}

impl Reference {
    /// The last word of the name, for a job that has no command to be named after.
    pub fn short_name(&self) -> &str {
        let (Self::Registry { repository: path, .. } | Self::Layout { folder: path, .. } | Self::Archive(path)) = self;
        path.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
    }
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_REFERENCE_LENGTH || text.contains(char::is_control) {
            return Err(format!("an image's name is one line of up to {MAX_REFERENCE_LENGTH} bytes; correct it"));
        }
        if [".sqsh", ".sif", ".squashfs"].iter().any(|ending| text.ends_with(ending)) {
            return Err(format!(
                "{text} is a squashed file system, and neap runs OCI images; name the image that it was made from"
            ));
        }
        let is_a_file = text.starts_with(['/', '.']) || ARCHIVE_ENDINGS.iter().any(|ending| text.ends_with(ending));
        let found = if let Some(rest) = text.strip_prefix("oci:") {
            let (folder, tag) = rest.split_once(':').map_or((rest, None), |(folder, tag)| (folder, Some(tag)));
            (!folder.is_empty() && tag != Some(""))
                .then(|| Self::Layout { folder: folder.to_owned(), tag: tag.map(str::to_owned) })
        } else if let Some(file) = text.strip_prefix("docker-archive:").or(is_a_file.then_some(text)) {
            (!file.is_empty()).then(|| Self::Archive(file.to_owned()))
        } else {
            in_registry(text.strip_prefix("docker://").unwrap_or(text))
        };
        found.ok_or_else(|| {
            format!("{text:?} names no image; write it like nvcr.io/nvidia/pytorch:25.01-py3, oci:DIR:TAG or FILE.tar")
        })
    }
}

fn in_registry(text: &str) -> Option<Reference> {
    let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
    let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let (repository, tag) = tagged.map_or((name, None), |(repository, tag)| (repository, Some(tag)));
    let is_word = |word: &str, others: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric() || "_[".contains(first))
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || others.contains(letter))
    };
    let (host, path) = repository.split_once('/').unwrap_or(("localhost", repository));
    let is_valid = is_word(host, "._-:[]")
        && path.split('/').all(|word| is_word(word, "._-") && !word.contains(char::is_uppercase))
        && tag.is_none_or(|tag| is_word(tag, "._-"))
        && digest.is_none_or(is_digest);
    let (tag, digest) = (tag.map(str::to_owned), digest.map(str::to_owned));
    is_valid.then(|| Reference::Registry { repository: repository.to_owned(), tag, digest })
}

pub fn is_digest(text: &str) -> bool {
    let is_hex = |hex: &str| hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    text.strip_prefix("sha256:").is_some_and(is_hex)
}

/// A folder or file of the node that is seen in the image: `SOURCE[:TARGET][:ro]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub source: PathBuf,
    /// `None` is the same path as on the node.
    pub target: Option<PathBuf>,
    pub is_read_only: bool,
}

impl FromStr for Mount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut words: Vec<&str> = text.split(':').collect();
        let mode = words.pop_if(|last| text.contains(':') && ["ro", "rw"].contains(last));
        let (source, target) = match words[..] {
            [source] => (source, None),
            [source, target] if target.starts_with('/') => (source, Some(Path::new(target))),
            _ => ("", None),
        };
        if source.is_empty() || text.contains('\0') {
            return Err(format!("{text:?} is not a mount; write it like /data, /data:/mnt or /data:/mnt:ro"));
        }
        let seen_at = target.unwrap_or(Path::new(source));
        let has_dots = target.is_some_and(|target| target.components().any(|part| part == Component::ParentDir));
        if seen_at == Path::new("/") || has_dots || RESERVED.iter().any(|own| seen_at.starts_with(own)) {
            return Err(format!("nothing can be mounted at {}; give another target after `:`", seen_at.display()));
        }
        Ok(Self { source: source.into(), target: target.map(Into::into), is_read_only: mode == Some("ro") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_read_as_people_write_them() {
        let digest = format!("sha256:{}", "a".repeat(64));
        let registry = |repository: &str, tag: Option<&str>, digest: Option<&str>| Reference::Registry {
            repository: repository.to_owned(),
            tag: tag.map(str::to_owned),
            digest: digest.map(str::to_owned),
        };
        for (text, wanted) in [
            ("ubuntu", registry("ubuntu", None, None)),
            ("docker://nvcr.io/nvidia/pytorch:25.01-py3", registry("nvcr.io/nvidia/pytorch", Some("25.01-py3"), None)),
            ("localhost:5000/a/b", registry("localhost:5000/a/b", None, None)),
            (&format!("a:V1@{digest}"), registry("a", Some("V1"), Some(&digest))),
            ("oci:my images:v:1", Reference::Layout { folder: "my images".to_owned(), tag: Some("v:1".to_owned()) }),
            ("saved.tar.gz", Reference::Archive("saved.tar.gz".to_owned())),
            ("docker-archive:saved", Reference::Archive("saved".to_owned())),
            ("./saved", Reference::Archive("./saved".to_owned())),
        ] {
            assert_eq!(text.parse(), Ok(wanted), "{text}");
        }
        for text in ["", "-v", "Ubuntu", "a b", "a:", "a@sha256:12", "a//b", "oci:", "https://a/b", "/x.sqsh", "a\nb"] {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_mount_has_a_source_and_perhaps_a_target_and_a_mode() {
        let parts = |text: &str| text.parse().map(|mount: Mount| (mount.source, mount.target, mount.is_read_only));
        assert_eq!(parts("/data"), Ok(("/data".into(), None, false)));
        assert_eq!(parts("ro"), Ok(("ro".into(), None, false)));
        assert_eq!(parts("data:ro"), Ok(("data".into(), None, true)));
        assert_eq!(parts("/a b:/mnt:rw"), Ok(("/a b".into(), Some("/mnt".into()), false)));
        for text in ["", ":/a", "/a:b", "/a:/b:z", "/", "/a:/", "/a:/proc/x", "/a:/b/../.neap"] {
            assert!(parts(text).is_err(), "{text}");
        }
    }
}
