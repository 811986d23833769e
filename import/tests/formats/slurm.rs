use crate::{assert_not_imported, assert_noted, assert_policy, import};

const DUMP: &str = include_str!("../../../fuzz/seeds/accounts/dump");

#[test]
fn limits_are_inherited_as_in_slurm() {
    let imported = import(&[DUMP]);
    let expected = "defaults.max_running_jobs = 10
        bank = [
            { name = 'root', shares = 1, gpu_quota = 64 }, { name = 'science', shares = 30 },
            { name = 'ml', parent = 'science', gpu_quota = 32, gpu_quota_by_model.a100 = 8, managers = ['alice'] },
        ]
        [[association]]
        user = 'alice'\nbank = 'ml'\nmax_running_jobs = 4\nmax_active_jobs = 50
        max_cores = 64\nmax_nodes = 2\nmax_gpus = 8\nmax_gpus_by_model.a100 = 2
        [[association]]
        user = 'alice'\nbank = 'science'\nshares = 2\nmax_active_jobs = 50
        [[association]]
        user = 'bob'\nbank = 'ml'\nmax_running_jobs = 5\nmax_active_jobs = 50";
    assert_policy(&imported, expected);
    let notes = [
        ("MaxTRESPerJob is left out", "(bob in ml)."),
        ("An account's GrpJobs", "(science)."),
        ("GrpTRES mem", "(ml)."),
        ("Fairshare=parent", "(ml)."),
        ("Associations by partition", "(bob in ml)."),
        ("Each QOS", "(normal)."),
        ("Description", "(science)."),
    ];
    assert_noted(&imported, &notes);
}

#[test]
fn a_dump_may_be_written_by_hand() {
    let text =
        "parent - root\naccount - \"ML\" : maxwall=1-00:00:00 : \\\n fairshare = 3 # most\nParent - ml\nUser - Al";
    let expected = "bank = [{ name = 'ml', shares = 3 }]\nassociation = [{ user = 'Al', bank = 'ml' }]";
    assert_policy(&import(&[text]), expected);
}

#[test]
fn a_budget_of_minutes_is_left_out_for_its_unit() {
    let imported = import(&["Parent - root\nAccount - ml:GrpTRESMins=gres/gpu=600"]);
    assert_noted(&imported, &[("GrpTRESMins is left out", "guaranteed GPU-hours (ml).")]);
}

#[test]
fn a_thousand_users_make_one_note() {
    let users: String = (1000..2000).map(|number| format!("User - u{number}:Priority=5\n")).collect();
    let imported = import(&[&format!("Parent - root\n{users}")]);
    assert_eq!(imported.not_carried.len(), 3);
    assert_noted(&imported, &[("Priority", "(1000 in all: u1000 in root, u1001 in root, u1002 in root, ...).")]);
}

#[test]
fn a_broken_dump_is_refused_at_its_line() {
    for (lines, line, words) in [
        ("Parent - lm", 2, "\"lm\" is not defined"),
        ("Parent - a\nAccount - b\nParent - b\nAccount - a\nUser - al", 5, "cycle"),
        ("User - al", 2, "no Parent"),
        ("Parent - root\nUser - al:MaxJobs=many", 3, "\"many\""),
        ("Parent - root\nUser - al:MaxJobs=1:maxjobs=2", 3, "twice"),
        ("Parent - root\nUser - 'al:MaxJobs=1", 3, "does not close"),
        ("Parent - root\nUser - al:Coordinator=lm", 3, "\"lm\" is not defined"),
        ("Parent - root\nUsr - al", 3, "no line of a dump"),
        ("Cluster - ebb", 2, "second cluster"),
    ] {
        assert_not_imported(&[&format!("Cluster - tide\n{lines}")], ("a", line), words);
    }
    assert_not_imported(&["top,,1", DUMP], ("b", 1), "by itself");
}
