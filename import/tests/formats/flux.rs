use crate::{assert_not_imported, assert_noted, assert_policy, import};

const ASSOCIATIONS: &str = include_str!("../../../fuzz/seeds/accounts/associations");
const QUEUES: &str = include_str!("../../../fuzz/seeds/accounts/queues");
const OLD_BANKS: &str = include_str!("../../../fuzz/seeds/accounts/banks");
const BANKS: &str = "bank_id,bank,active,parent_bank,shares,job_usage,priority
    1,root,1,,1,0.0,0.0\n2,ml,1,root,10,0.0,2.0\n3,old,0,root,1,0.0,0.0\n4,vision,1,old,5,0.0,0.0\n5,gone,0,old,1,0,0";

#[test]
fn the_tables_join_into_one_policy() {
    let config = "key,value\npriority_decay_half_life,86400.0\ndecay_factor,0.5";
    let usage = "username,userid,bank,last_job_timestamp\nalice,5001,ml,0.0";
    let imported = import(&[ASSOCIATIONS, BANKS, QUEUES, config, usage]);
    let expected = "priority.half_life = '1d'
        bank = [
            { name = 'root', shares = 1 }, { name = 'ml', shares = 10 }, { name = 'old', shares = 1 },
            { name = 'vision', parent = 'old', shares = 5 },
        ]
        queue = [
            { name = 'short', priority = 15, banks = ['ml'], max_running_jobs = 2 },
            { name = 'long', priority = 0, banks = ['ml'], max_running_jobs = 100, max_nodes = 8 },
        ]
        [[association]]
        user = 'alice'\nbank = 'ml'\nshares = 3
        max_running_jobs = 10\nmax_active_jobs = 2000\nmax_nodes = 4\nmax_cores = 256
        [[association]]
        user = 'alice'\nbank = 'vision'\nshares = 1\nmax_running_jobs = 5\nmax_active_jobs = 7
        [[association]]
        user = 'bob'\nbank = 'ml'\nshares = 1\nmax_running_jobs = 5\nmax_active_jobs = 7";
    assert_policy(&imported, expected);
    let notes = [
        ("Disabled associations", "(carol in ml)."),
        ("Disabled banks", "(gone)."),
        ("A bank's priority", "(ml)."),
        ("The queue long opens to more users", "(bob in ml)."),
        ("Queues that no association may use", "(closed)."),
        ("A queue's max_nodes", "(short)."),
        ("Each queue's priority is 5 higher", "."),
        ("Past jobs and usage", "(a, e)."),
        ("Settings", "(decay_factor)."),
        ("unlisted_users", "."),
    ];
    assert_noted(&imported, &notes);
}

#[test]
fn the_older_files_have_no_header() {
    let imported = import(&["al,5001,ml,2,5,7,2147483647,\n", OLD_BANKS]);
    let expected = "association = [{ user = 'al', bank = 'ml', shares = 2, max_running_jobs = 5, max_active_jobs = 7 }]
        bank = [
            { name = 'top', shares = 1 }, { name = 'ml', parent = 'top', shares = 10 },
            { name = 'vision', parent = 'top', shares = 5 },
        ]";
    assert_policy(&imported, expected);
    assert_noted(&imported, &[("The top bank", "(top)."), ("This older export", ".")]);
    assert_not_imported(&["al,5001,ml\nbo,5002,ml,1,5,7,1,"], ("a", 1), "3 of the 8");
}

#[test]
fn each_file_can_be_imported_alone() {
    let users = import(&[ASSOCIATIONS]);
    assert_eq!(users.policy.association("alice", None).unwrap().bank.as_ref(), "ml");
    assert_noted(&users, &[("With no table of banks", "(ml, vision)."), ("Queues that are in no", "(long, short).")]);
    assert_eq!(import(&[QUEUES]).policy.queues["closed"].priority, 5);
    assert_noted(&import(&[BANKS]), &[("No user is listed", ".")]);
}

#[test]
fn tables_that_do_not_fit_together_are_refused() {
    assert_not_imported(&["top,,1\na,b,1\nb,a,1"], ("a", 2), "cycle");
    assert_not_imported(&["top,,1\na,tpo,1"], ("a", 2), "\"tpo\" is not defined");
    assert_not_imported(&["top,,1\nroot,top,1"], ("a", 2), "rename");
    assert_not_imported(&["top,,1\nml,top,1", ASSOCIATIONS], ("b", 2), "\"vision\" is not defined");
    assert_not_imported(&[OLD_BANKS, "ml,top,11"], ("b", 1), "twice");
    assert_not_imported(&["al,1,ml,1,5,7,1,\nal,1,ml,1,6,7,1,"], ("a", 2), "twice");
    assert_not_imported(&[BANKS, "hello"], ("b", 1), "flux account export-db");
}
