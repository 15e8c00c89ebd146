//! A savepoint's *parts*: numbered, compressed files that together hold one sequence of records. The records of
//! all partitions are mixed, and each partition's are in order. So one part at a time is all that is in memory.

use anyhow::{Context as _, anyhow, ensure};
use millbeck_core::{Error, ErrorKind, Headers, RawRecord, Timestamp};
use tokio::task::spawn_blocking;

use super::Savepoint;
use super::manifest::{Manifest, Part, Role, damaged};
use super::storage::Location;
use crate::base::blocking::crashed;
use crate::cluster::Result;
use crate::config::Config;

/// A part ends with the batch of records that takes it past this size, or past its share of the memory budget.
const PART_BYTES: usize = 4 << 20;
/// A reader refuses a larger part. Only a record of nearly this size could make one.
const MAX_BYTES: u32 = 1 << 30;
const ZSTD_LEVEL: i32 = 1;

fn file_name(number: usize) -> String {
    format!("part-{number:06}.zst")
}

/// Where a record was.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    /// An index into the manifest's topics.
    pub topic: usize,
    pub partition: u32,
    pub offset: i64,
}

pub(super) struct PartWriter {
    location: Location,
    buffer: Vec<u8>,
    part_bytes: usize,
    parts: Vec<Part>,
}

impl PartWriter {
    pub fn new(location: Location, config: &Config) -> Self {
        let part_bytes = PART_BYTES.min(config.budget.held_output());
        Self { location, buffer: Vec::new(), part_bytes, parts: Vec::new() }
    }

    pub fn push(&mut self, origin: Origin, record: &RawRecord<'_>) {
        fn push_sized(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
            out.extend_from_slice(&bytes.map_or(-1, |it| it.len() as i32).to_be_bytes());
            out.extend_from_slice(bytes.unwrap_or_default());
        }
        let out = &mut self.buffer;
        out.extend_from_slice(&(origin.topic as u32).to_be_bytes());
        out.extend_from_slice(&origin.partition.to_be_bytes());
        out.extend_from_slice(&origin.offset.to_be_bytes());
        out.extend_from_slice(&record.timestamp.as_millis().to_be_bytes());
        push_sized(out, record.key);
        push_sized(out, record.value);
        out.extend_from_slice(&(record.headers.len() as u32).to_be_bytes());
        for (name, value) in record.headers.iter() {
            push_sized(out, Some(name.as_bytes()));
            push_sized(out, value);
        }
    }

    pub fn is_full(&self) -> bool {
        self.buffer.len() >= self.part_bytes
    }

    /// Writes the records that have been pushed as a part. After an error they are lost, so the savepoint must be
    /// given up.
    pub async fn write(&mut self) -> Result<()> {
        let plain = std::mem::take(&mut self.buffer);
        if plain.is_empty() {
            return Ok(());
        }
        let compress = move || {
            ensure!(plain.len() <= MAX_BYTES as usize, "a record is larger than {MAX_BYTES} bytes");
            let file = zstd::bulk::compress(&plain, ZSTD_LEVEL)?;
            let (bytes, plain_bytes) = (file.len() as u64, plain.len() as u32);
            Ok((Part { bytes, plain_bytes, crc32: crc32fast::hash(&file) }, file))
        };
        let failed =
            |cause| Error::new(ErrorKind::Storage, "cannot compress a part").caused_by(cause);
        let compressed = spawn_blocking(compress).await.unwrap_or_else(|it| Err(it.into()));
        let (part, file) = compressed.map_err(failed)?;
        self.location.put(&file_name(self.parts.len()), file).await?;
        self.parts.push(part);
        Ok(())
    }

    /// Writes the last part, and describes them all.
    pub async fn finish(mut self) -> Result<Vec<Part>> {
        self.write().await.map(|()| self.parts)
    }
}

/// A part that has passed its checksum.
pub(super) struct LoadedPart<'a> {
    savepoint: &'a Savepoint,
    name: String,
    plain: Vec<u8>,
}

impl<'a> LoadedPart<'a> {
    pub async fn load(savepoint: &'a Savepoint, number: usize) -> Result<Self> {
        let (name, part) = (file_name(number), savepoint.manifest.parts[number]);
        let damaged = |cause| damaged(&savepoint.location, &name, cause);
        let file = savepoint.location.get(&name, 2 * u64::from(MAX_BYTES).min(part.bytes)).await?;
        let file = file.ok_or_else(|| damaged(anyhow!("the file is missing")))?;
        let decompress = move || {
            ensure!(file.len() as u64 == part.bytes, "it should have {} bytes", part.bytes);
            ensure!(crc32fast::hash(&file) == part.crc32, "its checksum is wrong");
            ensure!(part.plain_bytes <= MAX_BYTES, "it is too large");
            Ok(zstd::bulk::decompress(&file, part.plain_bytes as usize)?)
        };
        let plain = spawn_blocking(decompress).await.map_err(crashed)?.map_err(damaged)?;
        Ok(Self { savepoint, name, plain })
    }

    /// The part's records, but for those of a repartition topic that had been processed by the time of the cut.
    pub fn records(&self) -> impl Iterator<Item = Result<(Origin, RawRecord<'_>)>> {
        let Savepoint { location, manifest } = self.savepoint;
        decode(manifest, &self.plain)
            .map(|it| it.map_err(|cause| damaged(location, &self.name, cause)))
    }
}

/// The records to restore from a decompressed part. An error ends them.
pub(super) fn decode<'a>(
    manifest: &'a Manifest,
    plain: &'a [u8],
) -> impl Iterator<Item = anyhow::Result<(Origin, RawRecord<'a>)>> {
    let mut rest = Bytes(plain);
    let next = move || {
        let record = (!rest.0.is_empty()).then(|| rest.record(manifest))?;
        Some(record.inspect_err(|_| rest.0 = &[]))
    };
    let is_processed = |origin: &Origin| {
        let topic = &manifest.topics[origin.topic];
        topic.role == Role::Repartition
            && topic.offset(origin.partition).is_some_and(|it| origin.offset < it.offset)
    };
    std::iter::from_fn(next).filter(move |it| !it.as_ref().is_ok_and(|it| is_processed(&it.0)))
}

/// The bytes of a part that have yet to be decoded.
struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    const CUT_SHORT: &'static str = "a record is cut short";

    fn take<const N: usize>(&mut self) -> anyhow::Result<[u8; N]> {
        let (&first, rest) = self.0.split_first_chunk().context(Self::CUT_SHORT)?;
        self.0 = rest;
        Ok(first)
    }

    fn sized(&mut self) -> anyhow::Result<Option<&'a [u8]>> {
        let Ok(length) = usize::try_from(i32::from_be_bytes(self.take()?)) else { return Ok(None) };
        let (first, rest) = self.0.split_at_checked(length).context(Self::CUT_SHORT)?;
        self.0 = rest;
        Ok(Some(first))
    }

    fn record(&mut self, manifest: &Manifest) -> anyhow::Result<(Origin, RawRecord<'a>)> {
        let origin = Origin {
            topic: u32::from_be_bytes(self.take()?) as usize,
            partition: u32::from_be_bytes(self.take()?),
            offset: i64::from_be_bytes(self.take()?),
        };
        let topic = manifest.topics.get(origin.topic);
        let is_known = topic.is_some_and(|it| it.has_records() && origin.partition < it.partitions);
        ensure!(is_known, "a record is of no partition that the manifest has");
        let timestamp = Timestamp::from_millis(i64::from_be_bytes(self.take()?));
        let (key, value, mut headers) = (self.sized()?, self.sized()?, Headers::new());
        for _ in 0..u32::from_be_bytes(self.take()?) {
            let name = str::from_utf8(self.sized()?.context("a header has no name")?)?;
            match self.sized()? {
                Some(value) => headers.push(name, value),
                None => headers.push_null(name),
            }
        }
        Ok((origin, RawRecord { key, value, timestamp, headers }))
    }
}
