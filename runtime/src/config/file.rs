//! Java's `.properties` format, however an editor saved it.

use std::path::Path;

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use java_properties::PropertiesIter;
use millbeck_core::{Error, ErrorKind};

pub(super) fn read(path: &Path) -> Result<Vec<(String, String)>, Error> {
    let parsed = std::fs::read(path).map_err(anyhow::Error::from).and_then(|bytes| parse(&bytes));
    parsed.map_err(|cause| {
        Error::new(ErrorKind::Config, format!("cannot read {path:?}")).caused_by(cause)
    })
}

pub(super) fn parse(bytes: &[u8]) -> anyhow::Result<Vec<(String, String)>> {
    // A byte order mark overrides this guess. Java's own default is Latin-1.
    let guess: &Encoding = if std::str::from_utf8(bytes).is_ok() { UTF_8 } else { WINDOWS_1252 };
    let (text, _, _) = guess.decode(bytes);
    // Spaces after a backslash would otherwise stop it from continuing the line.
    let lines: Vec<&str> =
        text.lines().flat_map(|line| line.split('\r')).map(str::trim_end).collect();
    let mut pairs = Vec::new();
    PropertiesIter::new_with_encoding(lines.join("\n").as_bytes(), UTF_8)
        .read_into(|key, value| pairs.push((key, value)))?;
    Ok(pairs)
}
