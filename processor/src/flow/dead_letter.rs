//! Writes a failed input record to the dead-letter topic, with the error headers that Kafka Streams uses.

use anyhow::{Context as _, Result};
use millbeck_core::{Error, Headers, RawRecord, Timestamp};

use super::Env;
use crate::output::{Route, check_size};

/// The most characters of error text in one header. An error can quote its record, and the dead letter must
/// still have room for the record itself.
const LONGEST_TEXT: usize = 2000;
/// The most bytes of a key or a value that an error quotes.
const LONGEST_QUOTE: usize = 500;

/// An input record as it was read, or a store's row that does not decode.
pub(crate) struct Original {
    /// The index of the input and the offset at which the record was read. `None` for a store's row.
    pub origin: Option<(usize, i64)>,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    timestamp: Timestamp,
    headers: Headers,
}

impl Original {
    pub fn new(origin: Option<(usize, i64)>, raw: &RawRecord<'_>) -> Self {
        let (key, value) = (raw.key.map(<[u8]>::to_vec), raw.value.map(<[u8]>::to_vec));
        Self { origin, key, value, timestamp: raw.timestamp, headers: raw.headers.clone() }
    }

    /// The key and the value as one line of text, for an error message.
    pub fn quote(&self) -> String {
        let quoted = |bytes: &Option<Vec<u8>>| match bytes {
            Some(bytes) if bytes.len() > LONGEST_QUOTE => {
                format!("\"{}…\"", bytes[..LONGEST_QUOTE].escape_ascii())
            }
            Some(bytes) => format!("\"{}\"", bytes.escape_ascii()),
            None => "null".into(),
        };
        format!(
            "The record has the key {} and the value {}",
            quoted(&self.key),
            quoted(&self.value)
        )
    }
}

fn shortened(text: String) -> String {
    text.chars().take(LONGEST_TEXT).collect()
}

/// Adds the dead letter for `error` to the task's output. Work that a punctuator, a record cache or a
/// buffer started has no original record, so its dead letter has a null key and value.
pub(crate) fn send(env: &mut Env, error: &Error) -> Result<()> {
    let topic = env.settings.dead_letter_topic.as_ref();
    let topic = topic.context("errors.dead.letter.queue.topic.name is not set")?;
    let mut letter = RawRecord { timestamp: env.now, ..RawRecord::default() };
    let original = env.original().and(env.provenance.original.clone());
    if let Some(original) = &original {
        (letter.key, letter.value) = (original.key.as_deref(), original.value.as_deref());
        letter.headers = original.headers.clone();
        // Keep the original timestamp only if it is valid, and not so far ahead that the broker would
        // refuse the dead letter too.
        let latest = env.settings.max_timestamp_lead.map_or(Timestamp::MAX, |lead| env.now + lead);
        if (Timestamp::EPOCH..=latest).contains(&original.timestamp)
            && !env.is_misdated(original.timestamp)
        {
            letter.timestamp = original.timestamp;
        }
    }
    let facts = [
        ("exception", Some(format!("millbeck::ErrorKind::{:?}", error.kind()))),
        ("message", error.cause().map(|cause| shortened(format!("{cause:#}")))),
        ("stacktrace", Some(shortened(error.to_string()))),
        ("topic", error.topic().map(str::to_owned)),
        ("partition", Some(error.partition().map_or(-1, i64::from).to_string())),
        ("offset", Some(error.offset().unwrap_or(-1).to_string())),
    ];
    for (name, value) in facts.map(|(name, value)| (format!("__streams.errors.{name}"), value)) {
        match value {
            Some(value) => letter.headers.push(name, value),
            None => letter.headers.push_null(name),
        }
    }
    check_size(letter.wire_size(), topic, env.settings.max_record_bytes)?;
    let route =
        Route::Hash(letter.key.map(|key| env.settings.partitioners.for_writing(topic).hash(key)));
    env.output.push(topic, letter, route);
    Ok(())
}
