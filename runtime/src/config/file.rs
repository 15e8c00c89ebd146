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
    let (mut tidy, mut continued) = (String::new(), false);
    // Spaces after a backslash would otherwise stop it from continuing the line.
    for line in text.lines().flat_map(|line| line.split('\r')).map(str::trim_end) {
        // The parser would take a comment's backslashes for escapes.
        let comment = !continued && line.trim_start().starts_with(['#', '!']);
        let line = if comment { "" } else { line };
        continued = (line.len() - line.trim_end_matches('\\').len()) % 2 == 1;
        tidy.extend([line, "\n"]);
    }
    // It would also drop a last line that is continued by nothing.
    tidy.push('\n');
    let mut pairs = Vec::new();
    PropertiesIter::new_with_encoding(tidy.as_bytes(), UTF_8)
        .read_into(|key, value| pairs.push((key, value)))?;
    Ok(pairs)
}
