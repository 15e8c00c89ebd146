//! Translates the Java TLS settings that librdkafka does not have in the same form. Here `java` holds
//! settings under Java's names, and `native` under librdkafka's.

use anyhow::{Result, ensure};
use millbeck_auth::{check_protocols, pem_lines, store_type};

use super::values::Properties;

const INLINE_PEM: [(&str, &str); 3] = [
    ("ssl.truststore.certificates", "ssl.ca.pem"),
    ("ssl.keystore.key", "ssl.key.pem"),
    ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
];

/// The cipher list that allows only TLS 1.3. librdkafka cannot set the least version of TLS (see
/// `rd_kafka_ssl_ctx_init`), but it can choose the ciphers of 1.2. OpenSSL does not offer this cipher,
/// which needs a pre-shared key, so only 1.3 is left.
pub(crate) const NO_CIPHER_BEFORE_1_3: &str = "PSK-AES256-GCM-SHA384";

pub(super) fn translate(java: &Properties, native: &mut Properties) -> Result<()> {
    let mut set = |key: &str, value: &str| drop(native.insert(key.to_owned(), value.to_owned()));
    let get = |key| java.get(key).filter(|value| !value.is_empty());
    if let Some(algorithm) = java.get("ssl.endpoint.identification.algorithm") {
        set(
            "ssl.endpoint.identification.algorithm",
            if algorithm.is_empty() { "none" } else { algorithm },
        );
    }
    for (key, name) in INLINE_PEM {
        get(key).inspect(|text| set(name, &pem_lines(text)));
    }
    if let Some(path) = get("ssl.truststore.location") {
        store_type(java, "ssl.truststore", path)?;
        set("ssl.ca.location", path);
    }
    if let Some(path) = get("ssl.keystore.location") {
        match store_type(java, "ssl.keystore", path)? {
            "PKCS12" => set("ssl.keystore.location", path),
            _ => ["ssl.key.location", "ssl.certificate.location"]
                .iter()
                .for_each(|key| set(key, path)),
        }
    }
    if check_protocols(java)? {
        ensure!(
            get("librdkafka.ssl.cipher.suites").is_none(),
            "librdkafka.ssl.cipher.suites would allow TLSv1.2, which ssl.enabled.protocols leaves out: remove one of them"
        );
        set("ssl.cipher.suites", NO_CIPHER_BEFORE_1_3);
    }
    Ok(())
}
