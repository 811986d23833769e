//! A name that is accepted is safe where it is used, and a refusal is safe to print.
#![no_main]

use neap_protocol::routes::check_url;
use neap_protocol::token::TokenHash;
use neap_protocol::wire::subject;
use neap_service::bus::check_server_version;
use neap_service::login_node::Pass;
use neap_service::token::{pin_in, without_pin};
use neap_spec::ids::{NodeName, check_label, check_model_name};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let node = NodeName::try_from(text.to_owned());
    if let Ok(node) = &node {
        assert!(!text.contains(['.', '*', '>', '/']) && !text.contains(char::is_whitespace));
        assert_eq!(subject::reporter(&subject::reports(node)).as_ref(), Ok(node));
    }
    if check_model_name(text).is_ok() {
        assert!(text.parse::<u64>().is_err() && !text.contains(['/', '?', '#', '%']) && text != "..");
    }
    if check_url(text).is_ok() {
        assert!(!text.contains([' ', '\'', '"', '$', '`', ';', '&', '|', '\\']));
    }
    for verdict in [node.map(drop), check_model_name(text), check_label("a name", text), check_url(text)] {
        assert!(!verdict.err().as_deref().unwrap_or(text).contains(char::is_control));
    }
    let _ = (subject::reporter(text), check_server_version(text));
    assert!(pin_in(text).is_none_or(|pin| text.trim().ends_with(pin)));
    assert!(text.trim().starts_with(without_pin(text)));
    assert!(Pass::read(text).is_none_or(|pass| check_label("a name", &pass.user).is_ok()));
    // A stored hash may be any text.
    assert!(text.starts_with(serde_json::from_value::<TokenHash>(text.into()).unwrap().id()));
});
