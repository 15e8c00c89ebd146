//! A table's column, and how it gets its value from a record.
//!
//! Values are encoded before anything is sent. A value that does not encode is then a refusal that names its
//! column, where the client's own error would look like that of a broken connection.

use std::error::Error;
use std::fmt;

use anyhow::{Context, Result, anyhow};
use bytes::{Bytes, BytesMut};
use millbeck_core::Record;
use millbeck_processor::database::Refused;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};

type Encoder<K, V> =
    Box<dyn Fn(&Record<K, V>, &Type, &mut BytesMut) -> Result<Parameter> + Send + Sync>;

pub(crate) struct Column<K, V> {
    pub name: String,
    /// Whether the column is part of the key by which rows are replaced and deleted.
    pub is_key: bool,
    rust_type: &'static str,
    accepts: fn(&Type) -> bool,
    encoder: Encoder<K, V>,
}

impl<K, V> Column<K, V> {
    pub fn new<T: ToSql>(
        name: String,
        is_key: bool,
        value: impl Fn(&Record<K, V>) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        let encoder = move |record: &Record<K, V>, sql_type: &Type, buffer: &mut BytesMut| {
            let value = value(record)?;
            let is_null = value.to_sql(sql_type, buffer).map_err(|cause| anyhow!(cause))?;
            let bytes = Some(buffer.split().freeze()).filter(|_| matches!(is_null, IsNull::No));
            Ok(Parameter { bytes, format: value.encode_format(sql_type) })
        };
        let (rust_type, encoder) = (std::any::type_name::<T>(), Box::new(encoder));
        Self { name, is_key, rust_type, accepts: T::accepts, encoder }
    }

    /// Fails if the column's values cannot be sent as `sql_type`. `encode` relies on this check.
    pub fn check_type(&self, sql_type: &Type) -> Result<(), Refused> {
        let Self { name, rust_type, accepts, .. } = self;
        let misfit =
            || format!("the column {name:?} is a {sql_type}, which cannot take a {rust_type}");
        if accepts(sql_type) { Ok(()) } else { Err(Refused::new(misfit())) }
    }

    pub fn encode(
        &self,
        record: &Record<K, V>,
        sql_type: &Type,
        buffer: &mut BytesMut,
    ) -> Result<Parameter> {
        let name = &self.name;
        let parameter = (self.encoder)(record, sql_type, buffer)
            .with_context(|| Refused::new(format!("there is no value for the column {name:?}")))?;
        // No null equals another, so such a row could be neither replaced nor deleted.
        if self.is_key && parameter.bytes.is_none() {
            return Err(Refused::new(format!("the key column {name:?} is null")).into());
        }
        Ok(parameter)
    }
}

/// An encoded value.
pub(crate) struct Parameter {
    /// `None` is SQL's null.
    bytes: Option<Bytes>,
    format: Format,
}

impl ToSql for Parameter {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Send + Sync>> {
        let Some(bytes) = &self.bytes else { return Ok(IsNull::Yes) };
        out.extend_from_slice(bytes);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        self.format
    }

    to_sql_checked!();
}

// The client logs parameters at its debug level, so this shows no value.
impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("_")
    }
}
