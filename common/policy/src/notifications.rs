//! Who hears of nodes and GPUs, and where users may send webhooks.

use neap_spec::notify::Recipient;
use serde::{Deserialize, Serialize};
use url::Url;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notifications {
    /// Their webhooks are secrets, so only administrators are shown this list.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub administrators: Vec<Recipient>,
    /// The URLs at or below which users' webhooks must be.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allowed_webhooks: Vec<String>,
    /// What follows the `@` in mail to a user's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mail_domain: Option<String>,
}

impl Notifications {
    /// Returns the URL to post to, if users may.
    pub fn allow_webhook(&self, text: &str) -> Result<Url, String> {
        let url = parse_webhook(text)?;
        let is_within = |allowed: Url| {
            let rest = url.path().strip_prefix(allowed.path().trim_end_matches('/'));
            allowed.origin() == url.origin() && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        if self.allowed_webhooks.iter().filter_map(|each| parse_webhook(each).ok()).any(is_within) {
            return Ok(url);
        }
        let others = match &self.allowed_webhooks[..] {
            [] => String::new(),
            allowed => format!("use one below {}, or ", allowed.join(" or ")),
        };
        Err(format!(
            "the policy does not allow this webhook at {}; {others}ask an administrator to add it to allowed_webhooks",
            url.origin().ascii_serialization()
        ))
    }
}

/// Resolves `..` and the like, so that the URL which is checked is the one which is called. No error repeats the text,
/// which is a secret.
pub fn parse_webhook(text: &str) -> Result<Url, String> {
    let url = Url::parse(text)
        .map_err(|error| format!("a webhook's URL is not valid ({error}); write it like https://HOST/PATH"))?;
    if !["http", "https"].contains(&url.scheme()) || !url.username().is_empty() || url.password().is_some() {
        return Err("a webhook's URL must start with https://HOST or http://HOST; correct it".to_owned());
    }
    // Some servers read these as `/` or `..`, which would lead out of an allowed path.
    let path = url.path().to_lowercase();
    match ["%2f", "%5c", "%25", "%2e", "..;"].into_iter().find(|each| path.contains(each)) {
        Some(found) => Err(format!("a webhook's path may not have {found:?}; use another")),
        None => Ok(url),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_webhook_must_be_at_or_below_an_allowed_url() {
        let allowed =
            Notifications { allowed_webhooks: vec!["https://chat.example/hooks".into()], ..Default::default() };
        for url in
            ["https://chat.example/hooks", "https://CHAT.example:443/hooks/a?b=c", "https://chat.example/a/../hooks/b"]
        {
            assert!(allowed.allow_webhook(url).unwrap().as_str().starts_with("https://chat.example/hooks"), "{url}");
        }
        for url in [
            "http://chat.example/hooks/a",
            "https://chat.example:8443/hooks/a",
            "https://chat.example.evil.example/hooks/a",
            "https://chat.example@evil.example/hooks/a",
            "https://evil.example\\@chat.example/hooks/a",
            "https://evil.example/#chat.example/hooks",
            "https://chat.example/hooksmith",
            "https://chat.example/hooks/../admin",
            "https://chat.example/hooks/%2e%2e/admin",
            "https://chat.example/hooks/..%2Fadmin",
            "https://chat.example/hooks/..;/admin",
            "https://chat.example/hooks/%2e%2e;/admin",
            "file:///hooks",
        ] {
            assert!(allowed.allow_webhook(url).is_err(), "{url}");
        }
        assert!(Notifications::default().allow_webhook("https://chat.example/hooks").is_err());
    }
}
