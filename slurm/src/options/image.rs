//! Pyxis's options, which run a job or a step in an image.

use anyhow::{Error, Result, bail};
use neap_spec::image::{ImageOptions, Mount, Reference};
use neap_spec::request::JobRequest;
use neap_spec::text::OsText;

use super::Options;

impl Options {
    pub fn image(&self) -> Result<Option<ImageOptions>> {
        let Some(reference) = self.parsed("container-image", reference)? else {
            for name in ["container-mounts", "container-workdir"] {
                self.refuse(name, "it needs an image; give --container-image too")?;
            }
            return Ok(None);
        };
        let mounts = self.parsed("container-mounts", |list| items(list).map(mount).collect())?.unwrap_or_default();
        let image = ImageOptions { reference, mounts, workdir: self.text("container-workdir") };
        self.parsed("container-workdir", |_| image.check().map_err(Error::msg))?;
        Ok(Some(image))
    }

    /// The caller's variables that win over the image's.
    pub fn variables_over_image(&self) -> Vec<OsText> {
        items(&self.text("container-env").unwrap_or_default()).map(Into::into).collect()
    }

    /// Runs a batch script in the image. Its steps then run there too.
    pub fn add_image(&self, request: &mut JobRequest) -> Result<()> {
        let Some(ImageOptions { reference, mounts, workdir }) = self.image()? else { return Ok(()) };
        (request.image, request.mount, request.image_workdir) = (Some(reference), mounts, workdir);
        let kept = self.variables_over_image().into_iter().filter(|name| std::env::var_os(name.as_os_str()).is_some());
        request.env.splice(..0, kept.map(|name| (name, None)));
        Ok(())
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').filter(|item| !item.is_empty())
}

/// Pyxis writes `[USER@]REGISTRY#IMAGE`. Here the login file says who the user is.
fn reference(text: &str) -> Result<String> {
    let text = match text.split_once('#').filter(|_| !text.starts_with(['/', '.']) && !text.starts_with("oci:")) {
        Some((registry, image)) => format!("{}/{image}", registry.rsplit(['@', '/']).next().unwrap_or_default()),
        None => text.to_owned(),
    };
    // Otherwise this would be looked for at Docker Hub, whose own images have no such names.
    if let Reference::Registry { repository, .. } = text.parse().map_err(Error::msg)?
        && (repository == "localhost" || repository.contains('.') && !repository.contains('/'))
    {
        bail!("{text} names only a registry; in a #SBATCH line, # starts a comment, so write {text}/IMAGE");
    }
    Ok(text)
}

/// Of Pyxis's flags, such as `ro+rprivate`, only `ro` makes a difference here.
fn mount(text: &str) -> Result<String> {
    let text = match text.splitn(3, ':').collect::<Vec<_>>()[..] {
        [source, target, flags] => {
            let is_read_only = flags.split('+').any(|flag| flag == "ro");
            let is_known = |flag: &str| ["ro", "rw", "private", "rprivate", "slave", "rslave"].contains(&flag);
            anyhow::ensure!(flags.split('+').all(is_known), "a mount takes ro or rw, not {flags:.40}");
            format!("{source}:{target}{}", if is_read_only { ":ro" } else { "" })
        }
        _ => text.to_owned(),
    };
    text.parse::<Mount>().map_err(Error::msg).map(|_| text)
}

#[cfg(test)]
mod tests {
    use super::super::Command;
    use super::super::tests::given;

    #[test]
    fn pyxiss_spellings_become_neaps() {
        let image = |line| given(Command::Srun, line)?.image();
        for line in [
            "--container-image nvcr.io#nvidia/pytorch:25.01-py3 --container-mounts /a:/b:ro+rprivate,/c",
            "--container-image docker://me@nvcr.io#nvidia/pytorch:25.01-py3 --container-mounts /a:/b:ro,/c,",
        ] {
            let image = image(line).unwrap().unwrap();
            assert_eq!(
                (&*image.reference, image.mounts.join(" ")),
                ("nvcr.io/nvidia/pytorch:25.01-py3", "/a:/b:ro /c".into())
            );
        }
        for (line, words) in [
            ("--container-image ./a.sqsh", "--container-image: ./a.sqsh is a squashed"),
            ("--container-image nvcr.io", "--container-image: nvcr.io names only a registry"),
            ("--container-image localhost:5000", "--container-image: localhost:5000 names only a registry"),
            ("--container-mounts /a", "--container-mounts: it needs an image"),
            ("--container-image a --container-mounts /a:/b:x", "--container-mounts: a mount takes"),
            ("--container-image a --container-workdir b", "--container-workdir"),
        ] {
            assert!(format!("{:#}", image(line).unwrap_err()).starts_with(words), "{line}");
        }
    }
}
