//! Advance reservations, putting a job first, and drains of several nodes.

use serde_json::json;

use crate::backup::restore_into_an_empty_nats;
use crate::cluster::{Cluster, assert_fails, idle, succeed, until_exists};
use crate::notifications::{Webhook, allow};
use crate::site::Site;
use crate::slurm::shell;

#[test]
fn reserved_nodes_are_lent_until_their_owner_wants_them() {
    let site = Site::running(1, "");
    site.neap("reservations set paper --nodes n1 --user ada --until +1h --reason deadline");
    let kept_out = site.script("submit -g 1 --user bo", "true");
    let borrower = site.script("submit -g 2 --user cy --preemptible", &idle("pids"));
    site.expect(&borrower, json!({"state": "running"}));
    assert!(site.neap(&format!("why {kept_out}")).contains("the reservation paper"));
    assert_eq!(site.json("nodes")[0]["reservation"], "paper");
    site.neap("slurm link bin");
    assert!(succeed(shell(&site, "scontrol show res")).contains("ReservationName=paper"));
    assert_eq!(succeed(shell(&site, "sinfo -h -t resv -o %N")), "n1");

    let owners = site.script("submit -g 1 --user ada", "true");
    site.expect(&owners, json!({"state": "succeeded"}));
    site.expect(&borrower, json!({"state": "running", "attempt": 2}));
    site.expect(&kept_out, json!({"state": "queued"}));
    site.neap("reservations remove paper");
    site.expect(&kept_out, json!({"state": "succeeded"}));
}

#[test]
fn a_reservation_a_first_job_and_an_undelivered_notice_are_in_a_backup() {
    let (mut site, hook) = (Site::running(2, ""), Webhook::new());
    allow(&site, &hook, "");
    hook.set_working(false);
    site.neap("reservations set cables --nodes n2 --maintenance --until +1h");
    let running = site.script(&format!("submit -g 2 --notify start --notify-to {}/a", hook.url), &until_exists("go"));
    let waiting = ["old", "new"].map(|name| site.script("submit -g 2", &format!("echo {name} >> order")));
    site.neap(&format!("expedite {}", waiting[1]));
    site.expect(&running, json!({"state": "running"}));
    hook.posts("refused", 1);
    let before = site.json("reservations");
    site.neap("backup saved");

    restore_into_an_empty_nats(&mut site);
    hook.set_working(true);
    assert_eq!(hook.posts("/a", 1)[0]["event"], "start");
    assert_eq!(site.json("reservations"), before);
    site.expect(&waiting[0], json!({"state": "queued"}));
    site.touch("go");
    assert_eq!(site.lines("order", 2), ["new", "old"]);
}

#[test]
fn a_reservations_end_counts_from_its_start_and_a_replacement_is_told() {
    let cluster = Cluster::simulated("nodes=1");
    let set = |until: &str| {
        let line =
            format!("reservations set night --nodes sim-1 --user alcie --from 2100-01-01T22:00Z --until {until}");
        cluster.command(&line).env("TZ", "UTC").output().unwrap()
    };
    assert_fails(set("02:00"), 0, &["no account alcie"]);
    assert_fails(set("+1h"), 0, &["replaces the reservation night", "until 2100-01-02T02:00:00Z"]);
    assert_eq!(cluster.json("reservations")[0]["until"], "2100-01-01T23:00:00Z");
    assert!(cluster.neap("nodes").contains("later in the reservation night"));
}

#[test]
fn a_drain_takes_a_range_and_a_reason() {
    let cluster = Cluster::simulated("nodes=4");
    let reasons = || {
        let nodes = cluster.json("nodes");
        Vec::from_iter(nodes.as_array().unwrap().iter().map(|node| node["drain_reason"].as_str().map(str::to_owned)))
    };
    assert_fails(cluster.attempt("drain sim-[3-5]"), 1, &["sim-5", "nothing was changed"]);
    cluster.neap("drain sim-[1-2] sim-4 --reason firmware");
    let firmware = || Some("firmware".to_owned());
    assert_eq!(reasons(), [firmware(), firmware(), None, firmware()]);
    assert!(cluster.neap("nodes").contains("firmware") && cluster.neap("events").contains("firmware"));
    cluster.neap("undrain sim-[1-2]");
    assert_eq!(reasons(), [None, None, None, firmware()]);
}
