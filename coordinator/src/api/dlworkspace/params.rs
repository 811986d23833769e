//! DLWorkspace's loosely typed job parameters, as a job request.

use neap_spec::job::JobKind;
use neap_spec::request::{JobRequest, RangeRequest};
use neap_spec::units::parse_size;
use serde_json::{Map, Value};

pub struct Params(pub Map<String, Value>);

impl Params {
    pub fn from_forms(query: Option<&str>, body: &[u8]) -> Self {
        let pairs = form_urlencoded::parse(body).chain(form_urlencoded::parse(query.unwrap_or_default().as_bytes()));
        Self(pairs.map(|(key, value)| (key.into_owned(), value.into())).collect())
    }

    /// Its web forms send an empty string for a field that was left blank.
    pub fn text(&self, key: &str) -> Result<Option<String>, String> {
        match self.0.get(key) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(text)) => Ok(Some(text.clone()).filter(|text| !text.trim().is_empty())),
            Some(value @ (Value::Number(_) | Value::Bool(_))) => Ok(Some(value.to_string())),
            Some(_) => Err(format!("{key} must be a string or a number")),
        }
    }

    fn parsed<T>(&self, key: &str, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, String> {
        let read = |text: String| parse(text.trim()).ok_or_else(|| format!("{key} must be {wanted}, not {text:?}"));
        self.text(key)?.map(read).transpose()
    }

    pub fn number(&self, key: &str) -> Result<Option<u32>, String> {
        self.parsed(key, "a whole number, 0 or more", |text| text.strip_suffix(".0").unwrap_or(text).parse().ok())
    }

    /// Kubernetes's fractions, such as `1.5` and `500m`, round up to whole cores.
    fn cores(&self, key: &str) -> Result<Option<u32>, String> {
        self.parsed(key, "a number of cores above 0, like 4 or 500m", |text| {
            let (digits, per_core) = text.strip_suffix('m').map_or((text, 1.0), |digits| (digits, 1000.0));
            let cores = (digits.parse::<f64>().ok()? / per_core).ceil();
            (1.0..=f64::from(u32::MAX)).contains(&cores).then_some(cores as u32)
        })
    }

    pub fn request(&self) -> Result<JobRequest, String> {
        let line = self.text("cmd")?.ok_or("give cmd, the shell line to run")?;
        let (min_gpu, max_gpu) = (self.number("mingpu")?, self.number("maxgpu")?);
        let older_gpus = self.number("resourcegpu")?.max(self.number("gpulimit")?).max(self.number("gpu_limit")?);
        let common = JobRequest {
            name: self.text("jobName")?,
            image: self.text("image")?,
            user: self.text("userName")?,
            bank: self.text("vcName")?,
            cores: self.cores("cpurequest")?,
            memory_bytes: self.parsed("memoryrequest", "a size, like 4096M or 4Gi", |text| parse_size(text).ok())?,
            command: Some(vec!["/bin/sh".into(), "-c".into(), line.as_str().into()]),
            ..JobRequest::default()
        };
        let preemptible = self.parsed("preemptionAllowed", "true or false", |text| match &*text.to_lowercase() {
            "true" | "1" => Some(true),
            "false" | "0" => Some(false),
            _ => None,
        })?;
        let training = JobRequest { gpus: older_gpus, preemptible, ..common.clone() };
        let inference = JobRequest { kind: JobKind::Inference, ..common };
        let required = |key: &str| self.number(key)?.ok_or_else(|| format!("this type of job needs {key}"));
        match self.text("jobtrainingtype")?.as_deref().unwrap_or("RegularJob") {
            "RegularJob" => Ok(training),
            "PSDistJob" => Ok(JobRequest { nodes: Some(required("numpsworker")?), ..training }),
            "InferenceJob" => {
                let min_gpu = Some(min_gpu.or(older_gpus).unwrap_or(0));
                Ok(JobRequest { range: RangeRequest { min_gpu, max_gpu, ..RangeRequest::default() }, ..inference })
            }
            "CPUInferenceJob" => Ok(JobRequest {
                gpus: Some(0),
                cores: self.number("numOfCPUPerWorker")?.or(inference.cores),
                range: RangeRequest { min_replicas: Some(required("numOfCPUWorker")?), ..RangeRequest::default() },
                ..inference
            }),
            other => Err(format!(
                "jobtrainingtype must be RegularJob, PSDistJob, InferenceJob or CPUInferenceJob, not {other:?}"
            )),
        }
    }
}
