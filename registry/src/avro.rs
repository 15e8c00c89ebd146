use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::{Result, ensure};
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::writer::datum::GenericDatumWriter;
use apache_avro::{Schema, from_value, to_value};
use millbeck_core::{Error, ErrorKind, Serde};
use schema_registry_converter::schema_registry_common::SchemaType;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::schemas::Schemas;
use crate::{Registry, read_frame, write_frame};

/// Avro, through `serde`. What another schema wrote is resolved to this one's, by Avro's rules.
pub struct Avro<T> {
    /// `None` if it only reads.
    id: Option<u32>,
    schema: Arc<Schema>,
    others: Arc<Schemas>,
    item: PhantomData<fn() -> T>,
}

impl Registry {
    /// Registers `schema` under `subject`, such as `orders-value`, and gives its serde.
    pub async fn avro<T>(&self, subject: &str, schema: &str) -> Result<Avro<T>, Error> {
        let reader = self.avro_reader(schema)?;
        Ok(Avro { id: Some(self.register(subject, SchemaType::Avro, schema).await?), ..reader })
    }

    /// A serde that only reads, and registers nothing.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn avro_reader<T>(&self, schema: &str) -> Result<Avro<T>, Error> {
        let invalid =
            |cause| Error::new(ErrorKind::Config, "an Avro schema is not valid").caused_by(cause);
        let (others, schema) =
            (Schemas::new(self, schema), Arc::new(Schema::parse_str(schema).map_err(invalid)?));
        Ok(Avro { id: None, schema, others, item: PhantomData })
    }
}

impl<T: Serialize + DeserializeOwned + Send + 'static> Serde for Avro<T> {
    type Item = T;

    fn serialize(&self, item: &T, out: &mut Vec<u8>) -> Result<()> {
        write_frame(self.id, out)?;
        let value = to_value(item)?.resolve(&self.schema)?;
        GenericDatumWriter::builder(&self.schema).build()?.write_value(out, value)?;
        Ok(())
    }

    fn deserialize(&self, bytes: &[u8]) -> Result<T> {
        let (id, mut data) = read_frame(bytes)?;
        let value = if self.id == Some(id) {
            GenericDatumReader::builder(&self.schema).build()?.read_value(&mut data)?
        } else {
            let written = self.others.get(id)?;
            let all = written.references.iter().chain([&written.schema]).collect();
            let reader = GenericDatumReader::builder(&written.schema).writer_schemata(all)?;
            reader.reader_schema(&self.schema).build()?.read_value(&mut data)?
        };
        ensure!(data.is_empty(), "{} bytes are left after its schema's last field", data.len());
        Ok(from_value(&value)?)
    }
}

impl<T> Clone for Avro<T> {
    fn clone(&self) -> Self {
        Self { schema: self.schema.clone(), others: self.others.clone(), ..*self }
    }
}

impl<T> std::fmt::Debug for Avro<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Avro").field("id", &self.id).finish_non_exhaustive()
    }
}
