//! Notifications, to real receivers. The scheduler's scripts cover when one is due.

mod receivers;

use std::fs;

use receivers::MailServer;
pub use receivers::Webhook;
use serde_json::{Value, json};

use crate::cluster::{Cluster, assert_fails, eventually, succeed};
use crate::discovery::{join_with_driver, set_gpus};
use crate::images::making::has_programs;
use crate::programs::write_script;
use crate::site::Site;
use crate::slurm::shell;

pub fn allow(site: &Site, hook: &Webhook, scheduling: &str) {
    site.set_scheduling(&format!("{scheduling}\n[notifications]\nallowed_webhooks = ['{}']", hook.url));
}

#[track_caller]
pub fn await_event(cluster: &Cluster, action: &str) -> Value {
    eventually(|| {
        let events = cluster.json("events");
        events.as_array().unwrap().iter().find(|each| each["action"] == action).cloned().ok_or(events.to_string())
    })
}

#[test]
fn a_webhook_gets_json_or_slacks_format_and_one_message_for_an_array() {
    let (site, hook) = (Site::running(1, ""), Webhook::new());
    assert_fails(site.attempt(&format!("submit --notify-to {}/a -- true", hook.url)), 1, &["allowed_webhooks"]);
    allow(&site, &hook, "");
    let to = format!("--notify-to {0}/secret --notify-to slack:{0}/slack", hook.url);
    let job = site.script(&format!("submit --name <!channel> --array 1-5 --notify start,fail {to}"), "exit 3");
    let [started, failed] = &hook.posts("/secret", 2)[..] else { panic!("too many") };
    assert_eq!([&started["event"], &failed["event"], &failed["job"]], [&json!("start"), &json!("fail"), &json!(1)]);
    assert!(
        failed["detail"].as_str().unwrap().starts_with("5 of its 5 elements failed") && started["id"] != failed["id"]
    );
    let text = hook.posts("/slack", 2)[1]["text"].to_string();
    assert!(text.contains("Job 1 (&lt;!channel&gt;) has failed: 5 of"), "{text}");
    for line in [format!("show {job} --json"), "jobs --all --json".into(), "events --json".into()] {
        assert!(!site.neap(&line).contains("/secret"), "{line}");
    }
    site.neap(&format!("run --notify-to {}/secret -- true", hook.url));
    assert_eq!(hook.posts("/secret", 3)[2]["summary"], "Job 7 (true) has succeeded");
}

#[test]
fn a_dead_receiver_delays_nothing_and_a_redirect_is_not_followed() {
    let (site, hook) = (Site::running(1, ""), Webhook::new());
    allow(&site, &hook, "");
    let run = |path: &str| site.neap(&format!("run --notify-to {}{path} -- true", hook.url));
    run("/hang");
    hook.posts("/hang", 1);
    run("/moved");
    run("/works");
    hook.posts("/works", 1);
    let detail = await_event(&site, "undelivered")["detail"].to_string();
    assert!(detail.contains("answered 307") && !detail.contains("/moved"), "{detail}");
    assert_eq!([hook.posts("/hang", 1).len(), hook.posts("/elsewhere", 0).len()], [1, 0]);
    assert!(!site.read("c1.log").contains("/moved"));
}

#[test]
fn a_failover_loses_no_notification_and_repeats_none_that_was_delivered() {
    let (mut site, hook) = (Site::running(1, ""), Webhook::new());
    allow(&site, &hook, "");
    site.start("c2");
    site.await_text("c2.log", "standing by");
    let run = format!("run --notify start,end --notify-to {}/a -- true", hook.url);
    site.neap(&run);
    hook.posts("/a", 2);
    hook.set_working(false);
    site.neap(&run);
    // A recipient's notices go in order, so the first job's have been recorded as delivered.
    let refused = hook.posts("refused", 1).remove(0);
    site.kill("c1");
    hook.set_working(true);
    let posts = hook.posts("/a", 4);
    let told = Vec::from_iter(posts.iter().map(|post| format!("{} {}", post["job"], post["event"].as_str().unwrap())));
    assert_eq!(told, ["1 start", "1 end", "2 start", "2 end"]);
    assert_eq!(posts[2], refused);
}

#[test]
fn mail_goes_through_sendmail_for_slurms_options_too() {
    if !has_programs(&["msmtp"]) {
        return;
    }
    let server = MailServer::new();
    let mut site = Site::new(1, "sendmail = './sendmail'\nmail_from = 'neap@lab.example'");
    write_script(&site.path("sendmail"), &format!("exec msmtp --host=127.0.0.1 --port={} \"$@\"", server.port));
    site.start("c1");
    site.join("n1");
    site.set_scheduling("[notifications]\nmail_domain = 'lab.example'");
    site.neap("slurm link bin");
    let script = "#!/bin/sh\n#SBATCH -J größe --mail-type=BEGIN,FAIL --mail-user=ada@home.example\nexit 3\n";
    fs::write(site.path("job.sh"), script).unwrap();
    succeed(shell(&site, "sbatch job.sh 2>notes"));
    assert_eq!(site.read("notes"), "");
    let mails = server.mails(2);
    for part in
        ["MAIL FROM:<neap@lab.example>", "RCPT TO:<ada@home.example>", "Subject: =?utf-8?", "exited with code 3"]
    {
        assert!(mails[1].replace("=\n", "").contains(part), "{part}: {}", mails[1]);
    }
    site.neap("submit --user bo --notify end -- true");
    let mail = server.mails(3).remove(2);
    assert!(
        mail.contains("TO:<bo@lab.example>") && mail.contains("Subject: [neap] Job 2 (true) has succeeded"),
        "{mail}"
    );

    fs::remove_file(site.path("sendmail")).unwrap();
    site.neap("run --notify end -- true");
    assert!(await_event(&site, "undelivered")["detail"].to_string().contains("has no ./sendmail"));
}

#[test]
fn administrators_hear_of_a_gpu_fault_and_a_silent_node_which_are_events_too() {
    let (mut site, hook) = (Site::running(0, ""), Webhook::new());
    join_with_driver(&mut site, "GPU-a\nGPU-b");
    site.set_scheduling(&format!("[notifications]\nadministrators = ['{}/ops']", hook.url));
    set_gpus(&site, "GPU-a\nGPU-b xid=79");
    let fault = hook.posts("/ops", 1).remove(0);
    assert_eq!([&fault["event"], &fault["node"]], ["gpu-fault", "n1"]);
    assert!(await_event(&site, "gpu-fault")["detail"].to_string().contains("n1:1 is out of service: XID 79"));
    site.kill("n1");
    assert_eq!(hook.posts("/ops", 2)[1]["event"], "node-down");
    assert_eq!(await_event(&site, "node-down")["user"], "neap");
}

#[test]
fn only_administrators_see_who_is_told() {
    let cluster = Cluster::simulated("nodes=1");
    cluster.apply_policy("notifications.administrators = ['https://chat.example/secret']");
    assert!(cluster.neap("policy show").contains("/secret"));
    let token = cluster.json("token create --user ada")["token"].as_str().unwrap().to_owned();
    for line in ["policy show", "policy show --json", "events --json"] {
        let mut command = cluster.command(line);
        command.env("NEAP_URL", cluster.read("state/api.url").trim()).env("NEAP_TOKEN", &token);
        assert!(!succeed(command).contains("/secret"), "{line}");
    }
}
