//! Chooses the client through which records are read and written. The settings alone decide that.

use super::keys::RAW_PREFIX;
use super::values::{Mistakes, Properties};

const KEY: &str = "client.path";
/// The SASL mechanisms that Millbeck's own client has.
const MECHANISMS: [&str; 4] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ClientPath {
    /// Millbeck's own client, which handles record batches whole.
    Batch,
    /// `because` names the setting that asks for librdkafka, or that only librdkafka can honour.
    Librdkafka { because: String },
}

/// `selected` has each client's settings as the user gave them, and `native` the same under librdkafka's names.
pub(super) fn choose(
    all: &Properties,
    (selected, native): (&[Properties], &[Properties]),
    mistakes: &mut Mistakes,
) -> ClientPath {
    let raw_key =
        selected.iter().flat_map(Properties::keys).find(|key| key.starts_with(RAW_PREFIX));
    let need = raw_key.cloned().or_else(|| native.iter().find_map(need_of));
    match (mistakes.choice(all, KEY, &[("batch", true), ("librdkafka", false)]), need) {
        (Some(false), _) => ClientPath::Librdkafka { because: KEY.into() },
        (None, Some(because)) => ClientPath::Librdkafka { because },
        (Some(true), Some(need)) => {
            mistakes.add(format!(
                "{KEY} is batch, but only librdkafka can honour {need}: remove one of them"
            ));
            ClientPath::Batch
        }
        (_, None) => ClientPath::Batch,
    }
}

/// One of a client's settings that only librdkafka can honour.
fn need_of(native: &Properties) -> Option<String> {
    let get = |key: &str| native.get(key).map(String::as_str);
    let has_sasl = get("security.protocol").is_some_and(|it| it.to_uppercase().starts_with("SASL"));
    let mechanism = get("sasl.mechanism").unwrap_or("GSSAPI");
    let needs = [
        ("sasl.mechanism", (has_sasl && !MECHANISMS.contains(&mechanism)).then_some(mechanism)),
        (
            "client.dns.lookup",
            get("client.dns.lookup").filter(|it| !it.eq_ignore_ascii_case("use_all_dns_ips")),
        ),
        ("ssl.ca.location", get("ssl.ca.location").filter(|&it| it == "probe")),
    ];
    needs.into_iter().find_map(|(key, value)| Some(format!("{key}={}", value?)))
}
