//! Fuzz targets for what a broker sends. No input may panic, or allocate without bound.

use std::ops::ControlFlow;

use bytes::Bytes;
use kafka_protocol::messages::*;
use millbeck_core::{Batch, LogPosition};

use crate::connection::{Api, decode};
use crate::fetch::{Room, Unpacker};
use crate::records::{BatchWriter, Compression, Compressor, Inflater, Next, Stamp, next_batch};

const MAX_BATCH_BYTES: usize = 1 << 20;

/// Unpacks any bytes as fetched record batches. Offsets must rise, memory must stay within its room, and the
/// records must come back alike from a batch that is written from them.
pub fn batches(bytes: &[u8]) {
    // Checksums are off, or next to no input would get past them.
    let mut unpacker = Unpacker::new(MAX_BATCH_BYTES, false);
    unpacker.piece_bytes = 500;
    let room = Room { usual: 20_000, most: 30_000, takes_any_record: false };
    let unpacked =
        unpacker.unpack((bytes, Vec::new()), (LogPosition::default(), Default::default()), room);
    assert!(unpacked.bytes <= room.most);
    let records = || unpacked.pieces.iter().flat_map(|piece| piece.records.iter());
    let offsets = records().map(|(_, &offset)| offset).chain([unpacked.position.offset]);
    assert!(offsets.is_sorted_by(|earlier, later| earlier < later));

    let mut writer = BatchWriter::default();
    records().for_each(|(record, _)| assert!(writer.push(&record, usize::MAX)));
    if writer.count() == 0 {
        return;
    }
    let (_, codec) = Compression::ALL[bytes.len() % Compression::ALL.len()];
    let written =
        writer.finish(Stamp::default(), &mut Compressor::new(codec)).expect("it compresses");
    let Ok(Next::Batch(batch)) = next_batch(&mut &*written) else { panic!("it is not a batch") };
    let mut again = Batch::default();
    let read = batch.verify().and(batch.read(&mut Inflater::new(MAX_BATCH_BYTES), |record, _| {
        again.push(record, ());
        ControlFlow::Continue(())
    }));
    assert!(read.is_ok() && again.iter().map(|it| it.0).eq(records().map(|it| it.0)));
}

/// Decodes any bytes as a response. The first two choose the request and its version.
pub fn responses(bytes: &[u8]) {
    fn read<R: Api>(version: u8, frame: Bytes) -> Option<R::Response> {
        // One beyond `SPOKEN` or two, for the second transaction protocol.
        let versions =
            Vec::from_iter(*R::SPOKEN.start()..=(R::SPOKEN.end() + 2).min(R::VERSIONS.max));
        decode::<R>(frame, versions[usize::from(version) % versions.len()], 0).ok()
    }
    let [request, version, frame @ ..] = bytes else { return };
    let (version, frame) = (*version, Bytes::copy_from_slice(frame));
    match request % 16 {
        0 => {
            let topics =
                read::<FetchRequest>(version, frame).into_iter().flat_map(|it| it.responses);
            topics
                .flat_map(|it| it.partitions)
                .filter_map(|it| it.records)
                .for_each(|it| batches(&it));
        }
        1 => {
            let answer = read::<MetadataRequest>(version, frame);
            answer
                .into_iter()
                .for_each(|answer| crate::cluster::Metadata::default().update(answer));
        }
        2 => drop(read::<ProduceRequest>(version, frame)),
        3 => drop(read::<ApiVersionsRequest>(version, frame)),
        4 => drop(read::<SaslHandshakeRequest>(version, frame)),
        5 => drop(read::<SaslAuthenticateRequest>(version, frame)),
        6 => drop(read::<FindCoordinatorRequest>(version, frame)),
        7 => drop(read::<ListOffsetsRequest>(version, frame)),
        8 => drop(read::<OffsetForLeaderEpochRequest>(version, frame)),
        9 => drop(read::<OffsetFetchRequest>(version, frame)),
        10 => drop(read::<OffsetCommitRequest>(version, frame)),
        11 => drop(read::<InitProducerIdRequest>(version, frame)),
        12 => drop(read::<AddPartitionsToTxnRequest>(version, frame)),
        13 => drop(read::<AddOffsetsToTxnRequest>(version, frame)),
        14 => drop(read::<TxnOffsetCommitRequest>(version, frame)),
        _ => drop(read::<EndTxnRequest>(version, frame)),
    }
}
