//! A job's variables and folder: what its owner chose, and what it merely inherited from their shell.
//!
//! An update keeps the chosen variables and renews the inherited ones. Those may hold people's keys, so they are deleted
//! soon after the job ends.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::text::OsText;

pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const KEPT_WHEN_CLEAN: [&str; 6] = ["HOME", "USER", "LOGNAME", "SHELL", "LANG", "TERM"];

pub type Variables = Vec<(OsText, OsText)>;

/// One `--env`: a name and a value. Without a value, the variable keeps the caller's value.
pub type Setting = (OsText, Option<OsText>);

/// Which of a job's variables, and whether its directory, were chosen rather than inherited.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Choices {
    /// The variables that were given a value.
    #[serde(skip_serializing_if = "is_default")]
    pub set: Vec<OsText>,
    /// The variables that were named without a value. They are inherited even under `--clean-env`.
    #[serde(skip_serializing_if = "is_default")]
    pub kept: Vec<OsText>,
    /// `--clean-env` was given.
    #[serde(skip_serializing_if = "is_default")]
    pub clean: bool,
    /// `--chdir` was given.
    #[serde(skip_serializing_if = "is_default")]
    pub directory: bool,
}

/// The environment, directory and umask of the process that sends a request, which a job can inherit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CallerEnvironment {
    pub environment: Variables,
    pub directory: Option<OsText>,
    pub umask: Option<u32>,
}

pub fn value_of<'a>(variables: &'a [(OsText, OsText)], name: &OsText) -> Option<&'a OsText> {
    variables.iter().rfind(|(each, _)| each == name).map(|(_, value)| value)
}

pub fn set(variables: &mut Variables, name: OsText, value: OsText) {
    variables.retain(|(each, _)| *each != name);
    variables.push((name, value));
}

/// Copies into `variables` the caller's value of each setting that has no value of its own.
pub fn with_named(mut variables: Variables, callers: &[(OsText, OsText)], settings: &[Setting]) -> Variables {
    for (name, _) in settings.iter().filter(|(_, value)| value.is_none()) {
        if let Some(value) = value_of(callers, name) {
            set(&mut variables, name.clone(), value.clone());
        }
    }
    variables
}

/// Whether an MPI library takes a variable as the way to its launcher, which holds only for the process that was given it.
pub fn leads_to_mpi_launcher(name: &str) -> bool {
    let names = ["PMI_FD", "PMI_PORT", "PMI_ID", "PMI_RANK", "PMI_SIZE", "PMI_JOBID", "PMIX_NAMESPACE", "PMIX_RANK"];
    names.contains(&name) || name.starts_with("PMIX_SERVER_URI")
}

/// What `--clean-env` leaves.
pub fn cleaned(variables: &[(OsText, OsText)]) -> Variables {
    let is_kept = |(name, _): &&(OsText, OsText)| KEPT_WHEN_CLEAN.iter().any(|kept| kept.as_bytes() == name.0);
    variables.iter().filter(is_kept).cloned().chain([("PATH".into(), SYSTEM_PATH.into())]).collect()
}

impl Choices {
    /// Records `settings` as choices, and returns the whole environment. `earlier` is the job's present one, if any.
    pub fn environment(
        &mut self,
        inherited: &[(OsText, OsText)],
        earlier: &[(OsText, OsText)],
        settings: &[Setting],
    ) -> Result<Variables, String> {
        let mut values = self.without_inherited(earlier);
        for (name, value) in settings {
            [&mut self.set, &mut self.kept].into_iter().for_each(|names| names.retain(|each| each != name));
            values.retain(|(each, _)| each != name);
            values.extend(value.clone().map(|value| (name.clone(), value)));
            if value.is_some() { &mut self.set } else { &mut self.kept }.push(name.clone());
        }
        for name in &self.kept {
            let unset = || format!("--env {0} keeps your value, and you have none; write {0}=VALUE", name.lossy());
            let value = value_of(inherited, name).or(value_of(earlier, name)).ok_or_else(unset)?;
            values.push((name.clone(), value.clone()));
        }
        let mut variables = if self.clean { cleaned(inherited) } else { inherited.to_vec() };
        values.into_iter().for_each(|(name, value)| set(&mut variables, name, value));
        Ok(variables)
    }

    pub fn without_inherited(&self, variables: &[(OsText, OsText)]) -> Variables {
        variables.iter().filter(|(name, _)| self.set.contains(name)).cloned().collect()
    }

    /// Sets `PWD` to a chosen directory. A shell trusts `PWD`, so it must not be the caller's if the job runs elsewhere.
    pub fn point_at(&self, directory: Option<&OsText>, variables: &mut Variables) {
        if let Some(directory) = directory.filter(|_| self.directory && !self.set.contains(&"PWD".into())) {
            set(variables, "PWD".into(), directory.clone());
        }
    }
}
