//! Job files: TOML whose keys are the long flags, with `_` for `-`.

use neap_files::toml_reader::{Fields, Reader};
use neap_protocol::api::{JobName, RangeRequest, ServingRequest, Submission};
use neap_spec::array::Array;
use neap_spec::job::JobKind;
use neap_spec::labels::parse_constraint;
use neap_spec::output_file;
use neap_spec::problem::Problem;
use neap_spec::text::OsText;
use neap_spec::units::{parse_duration, parse_size};
use neap_spec::warning::Warning;

use super::{Wishes, checked};

pub fn parse(text: &str, kind: JobKind) -> Result<Wishes, Vec<Problem>> {
    let (reader, mut wishes) = (Reader::new(text), Wishes::default());
    reader.read_document(|file| {
        wishes = read_common(file);
        match kind {
            JobKind::Training => read_training(file, &mut wishes),
            JobKind::Inference => read_inference(file, &mut wishes.given),
        }
    });
    reader.finish().map(|()| wishes)
}

fn duration(file: &mut Fields, key: &'static str) -> Option<String> {
    file.parsed(key, checked(parse_duration))
}

fn read_common(file: &mut Fields) -> Wishes {
    let pattern = |text: &str| output_file::check(&text.into()).map(|()| OsText::from(text));
    let words = file.texts("command").map(|words| words.unwrap_or_else(|line| vec!["sh".into(), "-c".into(), line]));
    let given = Submission {
        command: words.iter().flatten().map(|word| word.as_str().into()).collect(),
        name: file.text("name"),
        user: file.text("user"),
        bank: file.text("bank"),
        queue: file.text("queue"),
        gpus: file.number("gpus"),
        cores: file.number("cores"),
        memory_bytes: file.parsed("memory", parse_size),
        gpu_model: file.text("gpu_model"),
        constraint: file.parsed("constraint", checked(parse_constraint)),
        grace: duration(file, "grace"),
        directory: file.text("chdir").as_deref().map(Into::into),
        output: file.parsed("output", pattern),
        error: file.parsed("error", pattern),
        ..Submission::default()
    };
    let env =
        file.pairs("env").iter().map(|(name, value)| (name.as_str().into(), Some(value.as_str().into()))).collect();
    Wishes { given, env, nice: file.number("nice"), clean_env: file.flag("clean_env"), ..Wishes::default() }
}

fn read_training(file: &mut Fields, wishes: &mut Wishes) {
    let given = &mut wishes.given;
    given.nodes = file.number("nodes");
    given.time = duration(file, "time");
    given.array = file.parsed("array", checked(str::parse::<Array>));
    given.signal = file.parsed("signal", checked(str::parse::<Warning>));
    [given.after, given.after_any, given.after_failure] = ["after", "after_any", "after_failure"].map(|key| {
        let jobs = file.texts(key).into_iter().flat_map(|jobs| jobs.unwrap_or_else(|job| vec![job]));
        jobs.map(JobName::Text).collect()
    });
    wishes.retries = file.number("retries");
    wishes.preemptible = file.flag("preemptible");
    wishes.requeue = file.flag("requeue");
}

fn read_inference(file: &mut Fields, given: &mut Submission) {
    let [min_gpu, max_gpu, min_replicas, max_replicas] =
        ["min_gpu", "max_gpu", "min_replicas", "max_replicas"].map(|key| file.number(key));
    given.range = RangeRequest { min_gpu, max_gpu, min_replicas, max_replicas };
    given.serving = ServingRequest {
        ready: file.text("ready"),
        startup_limit: duration(file, "startup_limit"),
        unready_limit: duration(file, "unready_limit"),
        drain: duration(file, "drain"),
        max_wait: duration(file, "max_wait"),
        public: file.flag("public"),
        expose: file.texts("expose").map(|paths| paths.unwrap_or_else(|path| vec![path])),
        target_concurrency: file.number("target_concurrency"),
        cooldown: duration(file, "cooldown"),
    };
}
