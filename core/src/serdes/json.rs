//! The serde of plain JSON, with no schema registry. It refuses to write what it could not read back.

use std::marker::PhantomData;
use std::{fmt, io};

use anyhow::{Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::ser::{Formatter, Serializer};

use super::{Serde, finite};
use crate::privacy::json_error_without_data;

/// Plain JSON, through `serde`.
///
/// Encoding fails on a NaN or an infinity, since JSON has neither. It also fails on more than 127 levels of
/// arrays and objects, which could not be read back. A decoding error gives the line, the column and what
/// was expected, and never quotes the data.
///
/// ```
/// use millbeck::Serde;
/// use millbeck::serdes::Json;
///
/// let prices = Json::<Vec<u32>>::new();
/// assert_eq!(prices.deserialize(b"[250, 99]")?, [250, 99]);
///
/// let error = prices.deserialize(br#"["secret"]"#).unwrap_err();
/// assert_eq!(error.to_string(), "invalid type, expected u32 at line 1 column 9");
/// # millbeck::Result::<()>::Ok(())
/// ```
pub struct Json<T>(PhantomData<fn() -> T>);

impl<T> Json<T> {
    /// The JSON serde of `T`.
    pub const fn new() -> Self {
        Self(PhantomData)
    }
}

impl<T: Serialize + DeserializeOwned + Send + 'static> Serde for Json<T> {
    type Item = T;

    fn serialize(&self, item: &T, out: &mut Vec<u8>) -> Result<()> {
        let mut has_null = false;
        let watcher = Watcher { depth: 0, has_null: &mut has_null };
        item.serialize(&mut Serializer::with_formatter(out, watcher))?;
        // `serde_json` writes a NaN as `null`, so only output that has a `null` needs this second pass.
        Ok(if has_null { finite::check(item) } else { Ok(()) }?)
    }

    fn deserialize(&self, bytes: &[u8]) -> Result<T> {
        if let [0, _, _, _, _, ..] = bytes {
            bail!(
                "not plain JSON: it starts with a zero byte, like the five-byte Confluent framing"
            );
        }
        // .NET writes a byte order mark.
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        // Checking the whole text at once is quicker than checking each of its strings. Bytes that are not UTF-8 are
        // an error only where the type reads them as text.
        let item = str::from_utf8(bytes)
            .map_or_else(|_| serde_json::from_slice(bytes), serde_json::from_str);
        Ok(item.map_err(without_data)?)
    }
}

fn without_data(error: serde_json::Error) -> serde_json::Error {
    json_error_without_data(&error).map_or(error, serde::de::Error::custom)
}

#[test]
fn an_error_gives_the_place_and_the_cause_but_no_data() {
    #[derive(Debug, serde::Deserialize, Serialize)]
    #[serde(deny_unknown_fields)]
    struct Payment {
        cents: u8,
        state: Option<std::result::Result<(), ()>>,
        from: Option<std::net::Ipv4Addr>,
    }
    for (json, cause) in [
        (r#"{"cents":"4111"}"#, "invalid type, expected u8 at line 1 column 15"),
        (r#"{"cents":"x, expected 4111"}"#, "invalid type, expected u8 at line 1 column 27"),
        (r#"{"cents":4111}"#, "invalid value, expected u8 at line 1 column 13"),
        (r#"{"4111":1}"#, "unknown field, expected one of `cents`, `state`, `from` at line 1"),
        (r#"{"state":"4111"}"#, "unknown variant, expected `Ok` or `Err` at line 1"),
        (r#"{"from":"4111"}"#, "the type refuses the value at line 1"),
        (r#"{"cents":1 4111}"#, "expected `,` or `}` at line 1 column 12"),
        ("{}", "missing field `cents` at line 1 column 2"),
    ] {
        let error =
            format!("{:?}", Json::<Payment>::new().deserialize(json.as_bytes()).unwrap_err());
        let first_line = error.lines().next().unwrap();
        assert!(first_line.starts_with(cause) && !first_line.contains("4111"), "{error}");
    }
}

/// A JSON formatter that refuses deeper nesting than `serde_json` can read. Otherwise a store could keep,
/// for good, a value that never decodes.
struct Watcher<'a> {
    depth: u8,
    /// Whether a `null` has been written, which may stand for a NaN.
    has_null: &'a mut bool,
}

impl Watcher<'_> {
    const MOST: u8 = 127;

    fn open(&mut self, out: &mut (impl io::Write + ?Sized), bracket: u8) -> io::Result<()> {
        if self.depth == Self::MOST {
            return Err(io::Error::other(format!("it is nested more than {} deep", Self::MOST)));
        }
        self.depth += 1;
        out.write_all(&[bracket])
    }

    fn close(&mut self, out: &mut (impl io::Write + ?Sized), bracket: u8) -> io::Result<()> {
        self.depth -= 1;
        out.write_all(&[bracket])
    }
}

impl Formatter for Watcher<'_> {
    fn write_null<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        *self.has_null = true;
        out.write_all(b"null")
    }

    fn begin_array<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b'[')
    }

    fn end_array<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b']')
    }

    fn begin_object<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b'{')
    }

    fn end_object<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b'}')
    }
}

impl<T> Default for Json<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Clone for Json<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Json<T> {}

impl<T> fmt::Debug for Json<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Json<{}>", std::any::type_name::<T>())
    }
}
