//! Reads `[notifications]`.

use neap_files::toml_reader::Fields;
use neap_spec::notify::Recipient;

use crate::{Notifications, parse_webhook};

pub fn read_notifications(table: &mut Fields) -> Notifications {
    let administrator = |text: String| {
        let recipient: Recipient = text.parse()?;
        recipient.url().map(parse_webhook).transpose().map(|_| recipient)
    };
    let allowed = |text: String| match parse_webhook(&text)? {
        url if url.query().is_some() || text.contains('*') => {
            Err("an allowed webhook is a URL with no `?` or `*`; all below it are allowed too".to_owned())
        }
        _ => Ok(text),
    };
    let is_domain = |text: &&str| matches!(format!("user@{text}").parse(), Ok(Recipient::Mail(_)));
    let domain = |value: &toml::de::DeValue| value.as_str().filter(is_domain).map(str::to_owned);
    Notifications {
        administrators: read_list(table, "administrators", administrator),
        allowed_webhooks: read_list(table, "allowed_webhooks", allowed),
        mail_domain: table.value("mail_domain", "what follows the @, like \"lab.example\"", domain),
    }
}

fn read_list<T>(table: &mut Fields, key: &'static str, read: impl Fn(String) -> Result<T, String>) -> Vec<T> {
    let texts = table.texts(key).map(|texts| texts.unwrap_or_else(|one| vec![one])).unwrap_or_default();
    texts.into_iter().filter_map(|text| read(text).map_err(|problem| table.problem(key, problem)).ok()).collect()
}
