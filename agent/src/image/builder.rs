//! The stage that builds an image's root, as the job's user.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use neap_service::frames;
use neap_spec::environment;
use neap_spec::image::{Mount, Reference};
use nix::sys::stat::{Mode, umask};

use super::accounts::Accounts;
use super::cache::Cache;
use super::cdi::Driver;
use super::fetch::Source;
use super::root::{Bind, Root};
use super::{Image, Order, Report, own_tools};

pub fn run() -> Result<()> {
    nix::sys::prctl::set_name(c"neap-image")?;
    umask(Mode::from_bits_truncate(0o022));
    match build(frames::read_blocking(&mut io::stdin())?) {
        Ok(()) => Ok(()),
        Err(error) => Ok(report(&Report::Failed(format!("{error:#}")))?),
    }
}

fn report(report: &Report) -> io::Result<()> {
    io::stdout().write_all(&frames::encode(report)).and_then(|()| io::stdout().flush())
}

fn build(Order { settings, options, digest, directory, variables }: Order) -> Result<()> {
    let home = environment::value_of(&variables, &"HOME".into()).map(|home| PathBuf::from(home.as_os_str()));
    let home = home.filter(|home| home.is_absolute() && home.is_dir());
    let directory = match directory.map(|directory| PathBuf::from(directory.as_os_str())) {
        Some(directory) => directory.canonicalize().with_context(|| {
            format!(
                "cannot enter the working directory {}; submit from a folder that this node has",
                directory.display()
            )
        })?,
        None => home.clone().unwrap_or("/".into()),
    };
    // These come first, so that a mistake costs no pull.
    let mut binds = usual_binds(home.as_ref(), &directory);
    binds.extend(settings.sockets.iter().filter_map(|socket| socket.parent()).filter(|it| it.exists()).map(Bind::same));
    for mount in &options.mounts {
        let Mount { source, target, is_read_only } = mount.parse().map_err(anyhow::Error::msg)?;
        // No shell has expanded it in a job file.
        let in_home = home.as_ref().zip(source.strip_prefix("~").ok());
        let source = in_home.map_or_else(|| directory.join(&source), |(home, rest)| home.join(rest));
        let missing = || format!("cannot mount {}; give --mount a path that every node has", source.display());
        let target = target.unwrap_or(if mount.starts_with(['/', '~']) {
            source.clone()
        } else {
            source.canonicalize().with_context(missing)?
        });
        source.metadata().with_context(missing)?;
        binds.push(Bind { source, target, is_read_only });
    }
    let driver = Driver::find(&settings.cdi_folders)?;

    let cache = Cache::enter(&settings.cache, settings.cache_size)?;
    let scratch = cache.scratch()?;
    let reference: Reference = options.reference.parse().map_err(anyhow::Error::msg)?;
    let source = Source::new(&options.reference, reference, &directory, &variables, &scratch)?;
    let digest = match digest {
        Some(digest) => digest,
        None => {
            report(&Report::Found(source.resolve()?))?;
            frames::read_blocking(&mut io::stdin())?
        }
    };
    let (entry, mut config) = source.fetch(&cache, &digest)?;

    let (accounts, tools) =
        (Accounts::of_this_process(home.as_deref()), own_tools::OwnTools::find(&settings.commands)?);
    binds.extend(tools.binds().chain(driver.iter().flat_map(Driver::binds)));
    let root = Root::enter(&entry, &scratch, binds)?;
    let shell = accounts.write().context("cannot add the job's user to it")?;
    tools.write().context("cannot add neap's commands to it")?;
    driver.iter().try_for_each(Driver::write).context("cannot add the driver to it")?;
    root.attach()?;
    tools.cover_commands();
    config.env.get_or_insert_default().extend(driver.iter().flat_map(Driver::variables));
    let image = Image {
        reference: options.reference,
        digest,
        config,
        workdir: options.workdir,
        directory: directory.into_os_string().into(),
        shell: shell.into_os_string().into(),
        has_driver: driver.is_some(),
        commands: settings.commands,
    };
    report(&Report::Ready { image: image.into(), locked: [&entry, &scratch].map(|folder| folder.file.as_raw_fd()) })?;
    Ok(io::stdin().read(&mut [0]).map(drop)?)
}

fn usual_binds(home: Option<&PathBuf>, directory: &PathBuf) -> Vec<Bind> {
    // A mount within a mount would keep files from being renamed between the two.
    let directory =
        Some(directory).filter(|it| home.is_none_or(|home| home.parent().is_none() || !it.starts_with(home)));
    let own = home.into_iter().chain(directory).filter(|folder| folder.parent().is_some()).map(Bind::same);
    ["/proc", "/sys", "/dev"].map(Bind::same).into_iter().chain(own).collect()
}
