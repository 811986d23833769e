//! The parts of a script's job that `sbatch` and `neap submit` fill in alike.

use std::ffi::OsStr;

use anyhow::Result;
use neap_spec::array::Array;
use neap_spec::environment::Setting;
use neap_spec::output_file;
use neap_spec::program::SignalTarget;
use neap_spec::request::JobRequest;
use neap_spec::text::OsText;

use crate::export::Export;
use crate::options::Options;
use crate::variables;

/// Adds the files for the streams. `translate` turns a pattern into neap's own.
pub fn add_streams(
    options: &Options,
    request: &mut JobRequest,
    translate: impl Fn(&OsStr) -> Result<OsText>,
) -> Result<()> {
    let file = |name| {
        options.parsed(name, |text| {
            let pattern = match text.eq_ignore_ascii_case("none") {
                true => "/dev/null".into(),
                false => translate(options.value(name).unwrap_or_default())?,
            };
            output_file::check(&pattern).map_err(anyhow::Error::msg).map(|()| pattern)
        })
    };
    (request.output, request.error, request.input) = (file("output")?, file("error")?, file("input")?);
    request.truncate = options.truncates()?;
    Ok(())
}

/// Adds `--export`, and the variables that repeat the options. `array` is the job's, wherever it was given.
pub fn add_variables(options: &Options, array: Option<&str>, request: &mut JobRequest) -> Result<()> {
    let mut wants_login = options.has("get-user-env");
    if let Some(list) = options.value("export") {
        let Export { is_all, mut settings, before_all } = Export::parse(list);
        let later = settings.split_off(before_all);
        settings.retain(|(name, _)| std::env::var_os(name.as_os_str()).is_none());
        settings.extend(later);
        // A name that the caller has not set is skipped.
        let is_set = |(name, value): &Setting| value.is_some() || std::env::var_os(name.as_os_str()).is_some();
        request.env.extend(settings.into_iter().filter(is_set));
        request.clean_env = Some(!is_all);
        wants_login |= !is_all && !list.eq_ignore_ascii_case("nil");
    }
    let of_array = array.and_then(|text| text.parse::<Array>().ok()).map(|array| variables::of_array(&array));
    let of_array = of_array.into_iter().flatten().map(|(name, value)| (name, value.into()));
    let login = wants_login.then(|| ("SLURM_GET_USER_ENV", "1".into()));
    let all = variables::of_options(options)?.into_iter().chain(of_array).chain(login);
    request.env.extend(all.map(|(name, value)| (name.into(), Some(value.into()))));
    Ok(())
}

/// Sends `--signal` to the steps, or with `B:` to the script alone.
pub fn aim_warning(options: &Options, request: &mut JobRequest) {
    let target = if options.signals_the_script() { SignalTarget::Command } else { SignalTarget::Steps };
    request.signal_to = request.signal.is_some().then_some(target);
}
