//! `sacctmgr`.

use super::{lab, sh, shell};
use crate::cluster::assert_fails;

#[test]
fn it_lists_who_may_charge_which_account_and_changes_nothing() {
    let cluster = lab("nodes=1,gpus=0");
    let policy = "bank = [{name = 'sight'}, {name = 'speech'}]
        association = [{user = 'ann', bank = 'sight'}, {user = 'ann', bank = 'speech'}, {user = 'bo', bank = 'speech'}]";
    cluster.apply_policy(policy);
    for (words, expected) in [
        ("-n -s list user ann format=account%7", "  sight \n speech"),
        ("show assoc where account=Speech -P format=user,acc", "User|Account\n|speech\nann|speech\nbo|speech"),
        ("-nP show user name=ann,bo,nobody", "ann\nbo"),
        ("-np show cluster", "neap|"),
    ] {
        assert_eq!(sh(&cluster, &format!("sacctmgr {words}")), expected, "{words}");
    }
    for (words, remedy) in [("-i add user cy", "neap policy"), ("show assoc format=GrpTRES", "neap limits")] {
        assert_fails(shell(&cluster, &format!("sacctmgr {words}")).output().unwrap(), 1, &[remedy]);
    }
}
