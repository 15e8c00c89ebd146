//! Record batches that are cut short, corrupt, or far larger than they look.

use millbeck_core::RawRecord;
use millbeck_wire::ErrorKind;
use millbeck_wire::records::{Compression, Inflater, Stamp};

use crate::{decode, encode};

fn record(value: &[u8]) -> RawRecord<'_> {
    let headers = [("name", Some(vec![1, 2]))].into_iter().collect();
    RawRecord { key: Some(b"key"), value: Some(value), headers, ..RawRecord::default() }
}

#[test]
fn no_flipped_bit_and_no_cut_gives_a_wrong_record() {
    let (records, mut inflater) = ([record(b"one"), record(b"another")], Inflater::new(1 << 20));
    for (name, codec) in Compression::ALL {
        let sound = encode(records.clone(), Stamp::default(), codec);
        assert!(
            (0..sound.len()).all(|end| decode(&sound[..end], &mut inflater).unwrap().is_empty())
        );
        for bit in 0..sound.len() * 8 {
            let mut flipped = sound.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            // The checksum does not cover the offset, the length or the leader epoch.
            match decode(&flipped, &mut inflater) {
                Ok(read) if read.is_empty() => {
                    assert!((8..12).contains(&(bit / 8)), "{name}, bit {bit}")
                }
                Ok(read) => assert!(
                    bit / 8 < 16 && read.iter().map(|it| it.0).eq(records.clone()),
                    "{name}, bit {bit}"
                ),
                Err(error) => assert_eq!(error.kind, ErrorKind::BadBatch),
            }
        }
    }
}

#[test]
fn damage_behind_a_right_checksum_is_an_error_or_other_records_and_spoils_no_later_batch() {
    let (records, mut inflater, mut errors) =
        ([record(b"one"), record(&[7; 300])], Inflater::new(1 << 20), 0);
    for (_, codec) in Compression::ALL {
        let sound = encode(records.clone(), Stamp::default(), codec);
        for (index, byte) in
            (21..sound.len()).flat_map(|index| [0, 1, 0x7f, 0xff].map(|byte| (index, byte)))
        {
            let mut changed = sound.clone();
            changed[index] = byte;
            let checksum = crc_fast::crc32_iscsi(&changed[21..]);
            changed[17..21].copy_from_slice(&checksum.to_be_bytes());
            errors += usize::from(decode(&changed, &mut inflater).is_err());
            assert_eq!(decode(&sound, &mut inflater).unwrap().len(), 2);
        }
    }
    assert!(errors > 500, "{errors}");
}

#[test]
fn a_batch_may_inflate_to_the_limit_and_no_further() {
    let value = vec![0; 1 << 20];
    let size = encode([record(&value)], Stamp::default(), Compression::None).len() - 61;
    for (name, codec) in Compression::ALL {
        let bytes = encode([record(&value)], Stamp::default(), codec);
        let [within, beyond] =
            [size, size - 1].map(|limit| decode(&bytes, &mut Inflater::new(limit)));
        assert_eq!(
            (within.unwrap().len(), beyond.unwrap_err().kind),
            (1, ErrorKind::BatchTooLarge),
            "{name}"
        );
    }
}
