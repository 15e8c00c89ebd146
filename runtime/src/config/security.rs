//! Java's TLS and SASL settings that have no twin in librdkafka.

use regex::Regex;

use super::values::Properties;

const INLINE_PEM: [(&str, &str); 3] = [
    ("ssl.truststore.certificates", "ssl.ca.pem"),
    ("ssl.keystore.key", "ssl.key.pem"),
    ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
];

pub(super) fn translate(java: &Properties, native: &mut Properties) -> Result<(), String> {
    let mut set = |key: &str, value: &str| drop(native.insert(key.to_owned(), value.to_owned()));
    if let Some(algorithm) = java.get("ssl.endpoint.identification.algorithm") {
        set(
            "ssl.endpoint.identification.algorithm",
            if algorithm.is_empty() { "none" } else { algorithm },
        );
    }
    for (key, name) in INLINE_PEM {
        java.get(key).inspect(|text| set(name, &pem_lines(text)));
    }
    if let Some(path) = java.get("ssl.truststore.location") {
        if store_type(java, "ssl.truststore.type", path) != "PEM" {
            return Err(format!(
                "ssl.truststore.location must be a PEM file, with ssl.truststore.type=PEM: \
                 `keytool -list -rfc -keystore {path:?} > truststore.pem` converts it"
            ));
        }
        set("ssl.ca.location", path);
    }
    if let Some(path) = java.get("ssl.keystore.location") {
        match store_type(java, "ssl.keystore.type", path).as_str() {
            "PKCS12" => set("ssl.keystore.location", path),
            "PEM" => ["ssl.key.location", "ssl.certificate.location"]
                .iter()
                .for_each(|key| set(key, path)),
            _ => {
                return Err(format!(
                    "ssl.keystore.location must be a PKCS12 or PEM file, with ssl.keystore.type to match: `keytool \
                     -importkeystore -srckeystore {path:?} -destkeystore keystore.p12 -deststoretype PKCS12` converts it"
                ));
            }
        }
    }
    if let Some(jaas) = java.get("sasl.jaas.config") {
        let known_module =
            ["PlainLoginModule", "ScramLoginModule"].iter().any(|module| jaas.contains(module));
        let options = jaas_options(jaas);
        let (true, Some(username), Some(password)) =
            (known_module, options.get("username"), options.get("password"))
        else {
            return Err("sasl.jaas.config must name PlainLoginModule or ScramLoginModule, with a username and a password".into());
        };
        set("sasl.username", username);
        set("sasl.password", password);
    }
    Ok(())
}

/// The declared type; failing that, the one that the file's name suggests; failing that, Java's default.
fn store_type(java: &Properties, key: &str, path: &str) -> String {
    let suggested = match path.rsplit('.').next() {
        Some("pem" | "crt") => "PEM",
        Some("p12" | "pfx") => "PKCS12",
        _ => "JKS",
    };
    java.get(key).map_or(suggested, String::as_str).to_uppercase()
}

/// The `name="value"` pairs of a JAAS entry. A value may be quoted either way, or bare.
fn jaas_options(jaas: &str) -> Properties {
    let option = Regex::new(r#"(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;]+))"#)
        .expect("a valid pattern");
    let escape = Regex::new(r"\\(.)").expect("a valid pattern");
    let pairs = option.captures_iter(jaas).map(|found| found.extract());
    pairs
        .map(|(_, [name, value])| (name.to_owned(), escape.replace_all(value, "$1").into_owned()))
        .collect()
}

/// Continued lines of a `.properties` file lose their line breaks, which OpenSSL needs.
fn pem_lines(text: &str) -> String {
    let piece = Regex::new(r"-----[^-]+-----|[A-Za-z0-9+/=]{1,64}").expect("a valid pattern");
    piece.find_iter(text).flat_map(|found| [found.as_str(), "\n"]).collect()
}
