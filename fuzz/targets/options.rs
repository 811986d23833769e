//! The values of neap's own options read back from what neap writes, and one that is accepted is safe where it is used.
#![no_main]

#[path = "../../cli/args/times.rs"]
mod times;

use neap_policy::Notifications;
use neap_spec::array::Element;
use neap_spec::environment::{Choices, Setting, value_of};
use neap_spec::image::{Mount, Reference, is_digest};
use neap_spec::labels::parse_constraint;
use neap_spec::notify::{Notify, Recipient};
use neap_spec::output_file::{self, Names};
use neap_spec::warning::Warning;

fn images(text: &str) {
    if let Ok(reference) = text.parse::<Reference>() {
        assert!(!reference.short_name().contains('/'));
        if let Reference::Registry { repository, digest, .. } = reference {
            assert!(repository.split('/').all(|word| !word.is_empty() && !word.starts_with(['-', '.'])));
            assert!(digest.as_deref().is_none_or(is_digest));
        }
    }
    if let Ok(Mount { target: Some(target), .. }) = text.parse() {
        assert!(target.is_absolute() && !target.starts_with("/proc") && target.iter().all(|part| part != ".."));
    }
}

fn notifications(text: &str) {
    let (to, on): (Vec<_>, Vec<_>) = text.split(',').map(str::to_owned).partition(|word| word.contains(['@', '/']));
    if let Ok(notify) = Notify::parse(&on, &to) {
        let (on, to) = notify.words();
        assert_eq!(Notify::parse(&on, &to), Ok(notify));
    }
    if let Ok(Recipient::Mail(address)) = text.parse() {
        assert!(!address.starts_with('-') && !address.contains(['\r', '\n', ' ', '|', '/', ',', '<']));
    }
    let allowed = "https://hooks.example/team/";
    let policy = Notifications { allowed_webhooks: vec![allowed.to_owned()], ..Notifications::default() };
    if let Ok(url) = policy.allow_webhook(text) {
        assert_eq!(url.origin().ascii_serialization(), "https://hooks.example");
        assert!(format!("{}/", url.path()).starts_with("/team/") && !url.path().contains("/../"));
        assert_eq!(policy.allow_webhook(url.as_str()), Ok(url));
    }
}

fn variables(text: &str) {
    let setting = |item: &str| match item.split_once('=') {
        Some((name, value)) => (name.into(), Some(value.into())),
        None => (item.into(), None),
    };
    let (settings, inherited): (Vec<Setting>, _) = (text.split(',').map(setting).collect(), [("A".into(), "a".into())]);
    let mut choices = Choices::default();
    if let Ok(variables) = choices.environment(&inherited, &[], &settings) {
        let (name, value) = settings.last().unwrap();
        assert_eq!(value_of(&variables, name), Some(value.as_ref().unwrap_or(&inherited[0].1)));
        assert_eq!(choices.environment(&inherited, &variables, &[]), Ok(variables));
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    images(text);
    notifications(text);
    variables(text);
    if let Ok(needs) = parse_constraint(text) {
        assert_eq!(parse_constraint(&needs.join(",")), Ok(needs));
    }
    if let Ok(warning) = text.parse::<Warning>() {
        assert_eq!(warning.to_string().parse(), Ok(warning));
    }
    if let Ok(signal) = neap_service::signal::parse(text) {
        assert_eq!(neap_service::signal::parse(signal.as_str()), Ok(signal));
    }
    if let Some(element) = Element::parse(text) {
        assert_eq!(Element::parse(&element.to_string()), Some(element));
    }
    if output_file::check(&text.into()).is_ok() {
        let path = output_file::expand(&text.into(), &Names { name: "../a", user: "b/c", ..Names::default() }).unwrap();
        assert_eq!(path.lossy().matches('/').count(), text.matches('/').count());
    }
    if let Ok(moment) = times::parse_moment(text) {
        assert_eq!(times::parse_moment(&moment.to_string()), Ok(moment));
        let _ = ["18:00", "+1d", text].map(|end| times::parse_end(end, moment));
    }
    if let Ok(day) = times::parse_day(text) {
        assert_eq!(times::parse_day(&day.to_string()), Ok(day));
    }
    let _ = neap_client::config::parse_urls(text);
});
