//! Who may use the name of a model that has ended.

use serde_json::json;

use crate::cluster::assert_fails;
use crate::site::Site;

#[test]
fn a_name_stays_its_owners_until_it_is_released() {
    let mut site = Site::running(1, "archive_after = '0s'\nsnapshot_every = '8K'");
    let serve = |user: &str| format!("serve llama --user {user} --public -- sleep 600");
    for _ in 0..2 {
        let job = site.neap(&serve("ada"));
        assert_fails(site.attempt("names release llama"), 1, &["is still called llama"]);
        site.neap("cancel llama");
        site.expect(&job, json!({"state": "cancelled"}));
    }
    site.await_error("pause 2", "long ago");
    site.kill("c1");
    site.start("c1");
    site.expect_leader();
    assert_fails(site.attempt(&serve("eve")), 1, &["llama is ada's until", "neap names release llama"]);
    assert_eq!(site.json("names")[0]["user"], "ada");

    site.neap("names release llama");
    assert_eq!(site.json("names"), json!([]));
    site.neap(&serve("eve"));
    assert_fails(site.attempt("names release other"), 1, &["nobody has the name"]);
}
