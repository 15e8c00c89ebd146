//! Random batches against Java's record codec, in both directions. `BATCH_SEEDS` sets how many.
//!
//! The oracle takes lines of `read HEX`, and of `write FORMAT CODEC APPEND_TIME RECORDS`. A record is written as
//! `offset:timestamp:key:value:name=value,…`, with its bytes in hex and `-` for null.

use std::io::{Seek, Write};
use std::process::Command;

use millbeck_core::{Batch, Headers, RawRecord, Timestamp};
use millbeck_wire::records::{Compression, Inflater, Stamp};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::{decode, encode};

fn ask_java(lines: impl Iterator<Item = String>) -> Vec<String> {
    let here = env!("CARGO_MANIFEST_DIR");
    let classpath =
        Command::new(format!("{here}/../scripts/kafka/classpath")).output().unwrap().stdout;
    let mut input = tempfile::tempfile().unwrap();
    lines.for_each(|line| writeln!(input, "{line}").unwrap());
    input.rewind().unwrap();
    let mut java = Command::new("java");
    java.args([
        "-cp",
        str::from_utf8(&classpath).unwrap().trim(),
        &format!("{here}/tests/wire/RecordOracle.java"),
    ]);
    let output = java.stdin(input).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect()
}

fn seeds() -> impl Iterator<Item = StdRng> {
    (0..std::env::var("BATCH_SEEDS").map_or(300, |it| it.parse().unwrap()))
        .map(StdRng::seed_from_u64)
}

/// Null, empty, or of a length near one at which a varint or a compressed block grows.
fn bytes(random: &mut StdRng) -> Option<Vec<u8>> {
    let lengths: &[usize] =
        if random.random_bool(0.01) { &[8191, 8192, 70_000] } else { &[0, 1, 5, 63, 64, 200] };
    let (length, alphabet) = (*lengths.choose(random)?, random.random_range(0..=255));
    random
        .random_bool(0.85)
        .then(|| (0..length).map(|_| random.random_range(0..=alphabet)).collect())
}

/// Records of this `format`, from `offset` on, with gaps of up to `gap` offsets between them.
fn records(random: &mut StdRng, format: u8, mut offset: i64, gap: i64) -> Batch<i64> {
    let mut batch = Batch::default();
    for _ in 0..*[1, 2, 10, 70].choose(random).unwrap() {
        let count =
            if format == 2 && random.random_bool(0.3) { random.random_range(1..4) } else { 0 };
        let headers = Headers::from_iter(
            (0..count).map(|_| (*["", "a", "é☃"].choose(random).unwrap(), bytes(random))),
        );
        let time = *[0, 1, 1_700_000_000_000, i64::MAX - 100].choose(random).unwrap()
            + random.random_range(0..2) * 99;
        let timestamp = Timestamp::from_millis(if format == 0 { -1 } else { time });
        let (key, value) = (bytes(random), bytes(random));
        batch.push(
            RawRecord { key: key.as_deref(), value: value.as_deref(), timestamp, headers },
            offset,
        );
        offset += 1 + random.random_range(0..=gap);
    }
    batch
}

fn show(records: &Batch<i64>, append_time: Option<i64>) -> String {
    let hex = |bytes: Option<&[u8]>| bytes.map_or("-".into(), hex::encode);
    let shown = records.iter().map(|(record, offset)| {
        let headers = record
            .headers
            .iter()
            .map(|(name, value)| format!("{}={}", hex::encode(name), hex(value)));
        let time = append_time.unwrap_or(record.timestamp.as_millis());
        format!(
            "{offset}:{time}:{}:{}:{}",
            hex(record.key),
            hex(record.value),
            Vec::from_iter(headers).join(",")
        )
    });
    Vec::from_iter(shown).join(";")
}

#[test]
#[ignore = "needs Java"]
fn java_reads_what_we_write() {
    let case = |mut random: StdRng| {
        let (records, &(name, codec)) =
            (records(&mut random, 2, 0, 0), Compression::ALL.choose(&mut random).unwrap());
        let (id, epoch, sequence) = (
            random.random_range(0..i64::MAX),
            random.random_range(0..i16::MAX),
            random.random_range(0..i32::MAX),
        );
        let stamp = Stamp {
            producer_id: id,
            producer_epoch: epoch,
            sequence,
            is_transactional: random.random(),
        };
        let (last, latest) = (
            records.len() - 1,
            records.iter().map(|(it, _)| it.timestamp.as_millis()).max().unwrap(),
        );
        let expected = format!(
            "{name} {id} {epoch} {sequence} {} {last} {latest} {}",
            stamp.is_transactional,
            show(&records, None)
        );
        (
            format!("read {}", hex::encode(encode(records.iter().map(|it| it.0), stamp, codec))),
            expected,
        )
    };
    let (questions, expected): (Vec<_>, Vec<_>) = seeds().map(case).unzip();
    let answers = ask_java(questions.into_iter());
    assert_eq!(
        (answers.len(), answers.iter().zip(&expected).position(|(one, other)| one != other)),
        (expected.len(), None)
    );
}

#[test]
#[ignore = "needs Java"]
fn we_read_what_java_writes_in_every_format() {
    let case = |mut random: StdRng| {
        let format = *[0, 1, 2, 2].choose(&mut random).unwrap();
        // Zstandard came with format 2.
        let (codec, _) =
            *Compression::ALL[..if format == 2 { 5 } else { 4 }].choose(&mut random).unwrap();
        let (first, gap) =
            (*[0, 7, 1 << 40].choose(&mut random).unwrap(), random.random_range(0..2) * 100);
        let (records, append_time) = (
            records(&mut random, format, first, gap),
            (format > 0 && random.random_bool(0.2)).then_some(777),
        );
        (
            format!(
                "write {format} {codec} {} {}",
                append_time.unwrap_or(-1),
                show(&records, None)
            ),
            show(&records, append_time),
        )
    };
    let (questions, expected): (Vec<_>, Vec<_>) = seeds().map(case).unzip();
    let (answers, mut inflater) = (ask_java(questions.iter().cloned()), Inflater::new(1 << 24));
    assert_eq!(answers.len(), expected.len());
    for (seed, (answer, expected)) in answers.iter().zip(expected).enumerate() {
        let read = decode(&hex::decode(answer).unwrap(), &mut inflater)
            .map(|records| show(&records, None));
        assert!(
            read.as_ref().is_ok_and(|it| *it == expected),
            "seed {seed}, {:.16}: {:?}",
            questions[seed],
            read.err()
        );
    }
}
