use neap_import::job::file;
use neap_spec::job::JobKind;
use neap_spec::request::JobRequest;

fn training(text: &str) -> JobRequest {
    file::parse(text, JobKind::Training).unwrap()
}

#[test]
fn sizes_commands_and_dependencies_are_read_as_people_write_them() {
    for size in ["16GB", "16 GiB", "16g"] {
        assert_eq!(training(&format!("memory = '{size}'")).memory_bytes, Some(16 << 30));
    }
    let job = training("command = ['train', '--lr', 0.10]\nafter = [7, '8_1']\nafter_any = 9\nenv.SEED = 3");
    assert_eq!(job.command.unwrap(), ["train".into(), "--lr".into(), "0.10".into()]);
    assert_eq!((job.after[1].to_string(), job.after_any[0].to_string()), ("8_1".into(), "9".into()));
    assert_eq!(job.env, [("SEED".into(), Some("3".into()))]);
    assert_eq!(training("command = 'a | b'").command.unwrap(), ["sh".into(), "-c".into(), "a | b".into()]);
}

#[test]
fn every_problem_is_given_with_its_line_and_its_remedy() {
    let text = "gpu = 1\nmemory = 16\ntime = '90'\ngpu-model = 'h100'\narray = '5-1'\nmin_gpu = 1\nname = my job";
    let problems = file::parse(text, JobKind::Training).unwrap_err();
    let wanted = ["mean `gpus`", "with a unit", "like 90s", "mean `gpu_model`", "backwards", "unknown key", "quotes"];
    assert_eq!(problems.len(), wanted.len(), "{problems:?}");
    for ((line, problem), words) in (1..).zip(&problems).zip(wanted) {
        assert!(problem.line == line && problem.message.contains(words), "{problem}");
    }
}

#[test]
fn what_is_above_overrides_each_key_even_to_turn_it_off() {
    let lower =
        training("gpus = 2\ncores = 4\npreemptible = true\nnice = 9\nafter = 1\nenv = { A = 'file', B = 'file' }");
    let job = training("gpus = 0\npreemptible = false\nnice = 0\nafter_any = 2\nenv.A = 'flag'").merge(lower);
    assert_eq!(job.env.last(), Some(&("A".into(), Some("flag".into()))));
    assert_eq!(
        (job.gpus, job.cores, job.preemptible, job.nice, job.after.len()),
        (Some(0), Some(4), Some(false), Some(0), 0)
    );

    let model = |text| file::parse(text, JobKind::Inference).unwrap();
    let range = model("min_gpu = 4").merge(model("min_replicas = 1\nmax_replicas = 3")).range;
    assert_eq!((range.min_gpu, range.min_replicas, range.max_replicas), (Some(4), None, Some(3)));
}
