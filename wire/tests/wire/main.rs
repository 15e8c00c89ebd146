//! The record codec against Java's, and the clients against librdkafka's mock cluster and against a scripted broker.
//! The runtime's tests run the clients on real brokers.

mod damage;
mod java;
mod mock;
mod scripted;

use std::ops::ControlFlow;

use millbeck_core::{Batch, RawRecord};
use millbeck_wire::records::{
    BatchWriter, Compression, Compressor, Inflater, Next, Stamp, next_batch,
};

fn encode<'a>(
    records: impl IntoIterator<Item = RawRecord<'a>>,
    stamp: Stamp,
    codec: Compression,
) -> Vec<u8> {
    let mut writer = BatchWriter::default();
    records.into_iter().for_each(|record| assert!(writer.push(&record, usize::MAX)));
    writer.finish(stamp, &mut Compressor::new(codec)).unwrap()
}

/// The records of every whole batch, with their offsets.
fn decode(mut bytes: &[u8], inflater: &mut Inflater) -> millbeck_wire::Result<Batch<i64>> {
    let mut records = Batch::default();
    while let Next::Batch(batch) = next_batch(&mut bytes)? {
        batch.verify()?;
        batch.read(inflater, |record, offset| {
            records.push(record, offset);
            ControlFlow::Continue(())
        })?;
    }
    Ok(records)
}
