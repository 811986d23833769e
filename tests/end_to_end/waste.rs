//! What jobs use of what they hold, and idle jobs. Uses the stand-in NVML, whose GPU is busy while a process is on it.

use std::fs::{self, File};

use serde_json::{Value, json};

use crate::backup::restore_into_an_empty_nats;
use crate::cluster::{Spawned, await_death, eventually, idle, is_alive, until_exists};
use crate::discovery::{join_with_driver, set_gpus};
use crate::notifications::{Webhook, allow};
use crate::programs::write_script;
use crate::site::Site;

/// Describes itself as Jupyter does, and then does nothing.
const NOTEBOOK: &str = r#"echo $$ >> pid
echo "{\"port\": 9, \"base_url\": \"/\", \"token\": \"$JUPYTER_TOKEN\", \"password\": false}" >next
mv next jpserver-$$.json; exec sleep 600"#;

#[track_caller]
fn await_use(site: &Site, job: &str, is_enough: impl Fn(&Value) -> bool) -> Value {
    eventually(|| {
        let used = site.json(&format!("show {job}"))["efficiency"].clone();
        if is_enough(&used) { Ok(used) } else { Err(used.to_string()) }
    })
}

fn is_positive(figure: &Value) -> bool {
    figure.as_f64().is_some_and(|figure| figure > 0.0)
}

#[test]
fn an_idle_notebook_is_reported_warned_demoted_and_preempted_and_its_owner_is_told() {
    let (mut site, hook) = (Site::running(0, "idle_after = '1s'"), Webhook::new());
    join_with_driver(&mut site, "GPU-a\nGPU-b unsupported");
    allow(&site, &hook, "demote_idle_after = '8s'");
    write_script(&site.path("jupyter"), NOTEBOOK);
    let flags = format!("--port 0 -g 1 --notify idle --notify-to {}/me", hook.url);
    let mut command = site.command(&format!("notebook {flags} -- ./jupyter"));
    command.env("JUPYTER_RUNTIME_DIR", site.folder.path());
    command.stdout(File::create(site.path("link")).unwrap()).stderr(File::create(site.path("said")).unwrap());
    let _client = Spawned(command.spawn().unwrap());
    let notebook = site.pids("pid", 1)[0];
    let unreadable = site.script("submit -g 1", &idle("other"));
    let told = |count: usize| hook.posts("/me", count)[count - 1]["summary"].as_str().unwrap().to_owned();

    assert_eq!(told(1), "Job 1 (notebook) is idle");
    assert_eq!(site.json("jobs --idle")[0]["id"], 1);
    assert_eq!(told(2), "Job 1 (notebook) is idle, and will become preemptible");
    assert_eq!(told(3), "Job 1 (notebook) is idle, and is now preemptible");
    let listed = site.neap("jobs --idle");
    assert!(listed.lines().count() == 2 && listed.contains("demoted"), "{listed}");
    assert!(is_alive(notebook));

    // Work makes it guaranteed again.
    set_gpus(&site, &format!("GPU-a compute={notebook}\nGPU-b unsupported"));
    site.expect("1", json!({"idle": null}));
    let waiting = site.script("submit -g 1 --user bo", "true");
    site.expect(&waiting, json!({"state": "queued"}));
    set_gpus(&site, "GPU-a\nGPU-b unsupported");
    site.expect(&waiting, json!({"state": "succeeded"}));
    await_death(notebook);
    site.expect("1", json!({"state": "paused"}));
    site.expect(&unreadable, json!({"state": "running", "attempt": 1, "idle": null}));
    let events = || Vec::from_iter(hook.posts("/me", 0).iter().map(|post| post["summary"].to_string()));
    eventually(|| {
        events().pop().filter(|last| last.contains("was preempted, and is paused")).ok_or(events().join("\n"))
    });
}

#[test]
fn a_jobs_use_is_kept_through_the_archive_and_a_restore() {
    let mut site = Site::running(0, "archive_after = '0s'");
    join_with_driver(&mut site, "GPU-a");
    let work = "my $held = 'x' x $ARGV[0]; 1 while (times)[0] < 0.5; select undef, undef, undef, 0.02 until -e 'go'";
    fs::write(site.path("work.pl"), work).unwrap();
    let job = site
        .script("submit -g 1 --user ada", &format!("echo $$ >> pid; {}; perl work.pl 50000000", until_exists("start")));
    let pid = site.pids("pid", 1)[0];
    await_use(&site, &job, |used| is_positive(&used["idle_gpu_seconds"]));
    set_gpus(&site, &format!("GPU-a compute={pid}"));
    site.touch("start");
    await_use(&site, &job, |used| is_positive(&used["busy_gpu_seconds"]));
    set_gpus(&site, "GPU-a");
    site.touch("go");
    site.neap("wait 1");
    site.await_archived("1");

    let (used, usage) = (site.json("show 1")["efficiency"].clone(), site.json("usage"));
    let figure = |name: &str| used[name].as_f64().unwrap();
    assert!((0.5..30.0).contains(&figure("core_seconds")) && figure("held_core_seconds") > 1.0, "{used}");
    assert!((5e7..5e8).contains(&figure("peak_memory_bytes")) && used["peak_gpu_memory_bytes"] == 1 << 30, "{used}");
    let (busy, idle) = (figure("busy_gpu_seconds"), figure("idle_gpu_seconds"));
    assert!((figure("gpu_utilisation") - 97.0 * busy / (busy + idle)).abs() < 1.0, "{used}");
    let hours = |name: &str| usage[0][format!("{name}_gpu_hours")].as_f64().unwrap();
    assert!((hours("busy") * 3600.0 - busy).abs() < 0.5 && hours("busy") + hours("idle") <= hours("held"), "{usage}");
    let shown = site.neap("show 1");
    assert!(["GPU utilisation", "at most 1G", "core time"].iter().all(|row| shown.contains(row)), "{shown}");

    site.neap("backup saved");
    restore_into_an_empty_nats(&mut site);
    assert_eq!((site.json("show 1")["efficiency"].clone(), site.json("usage")), (used, usage));
}
