//! A savepoint's files: the format that `tests/data/savepoint-1` pins, damage, and storage that fails.

use std::fs;
use std::path::{Path, PathBuf};

use millbeck::ErrorKind;
use millbeck::savepoint::Restore;
use serde_json::json;

use super::*;
use crate::process::repository;
use crate::topologies::*;

const FILES: [&str; 2] = ["manifest.jsonl", "part-000000.zst"];

/// Copies the fixture, with `edit` applied to its manifest. That is of `counting_regrouped` on one partition, which has
/// counted two keys three times each, and has one more record for `k0` under way.
fn fixture(into: &Path, edit: impl Fn(&str) -> String) -> PathBuf {
    let (from, to) = (repository().join("tests/data/savepoint-1"), into.join("copy"));
    fs::create_dir_all(&to).unwrap();
    fs::copy(from.join(FILES[1]), to.join(FILES[1])).unwrap();
    let body = edit(fs::read_to_string(from.join(FILES[0])).unwrap().lines().next().unwrap());
    let checksum = json!({ "crc32": crc32fast::hash(body.as_bytes()) });
    fs::write(to.join(FILES[0]), format!("{body}\n{checksum}\n")).unwrap();
    to
}

async fn inspect(path: &Path) -> Result<serde_json::Value, Error> {
    Ok(json!(Savepoint::open(&Location::directory(path)).await?.inspect(QUIETLY).await?))
}

#[tokio::test]
async fn the_format_is_pinned() {
    let expected = json!({
        "inputs": [{ "topic": "fixture-in", "partition": 0, "offset": 6, "time": 1000 }],
        "topics": [
            { "topic": "fixture-counts-changelog", "store": "counts", "partitions": 1, "records": 2 },
            { "topic": "fixture-counts-repartition", "store": null, "partitions": 1, "records": 1 },
        ],
        "unsaved": [],
    });
    assert_eq!(inspect(&repository().join("tests/data/savepoint-1")).await.unwrap(), expected);
    let directory = tempfile::tempdir().unwrap();
    let newer = fixture(directory.path(), |it| it.replacen(r#""version":1"#, r#""version":2"#, 1));
    assert_mentions(&inspect(&newer).await.unwrap_err(), &["version 2", "newer Millbeck"]);
}

#[tokio::test]
async fn a_change_of_any_byte_or_length_is_noticed() {
    let directory = tempfile::tempdir().unwrap();
    let copy = fixture(directory.path(), str::to_owned);
    for file in FILES {
        let whole = fs::read(copy.join(file)).unwrap();
        let flipped =
            (0..whole.len()).map(|at| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat());
        let resized =
            [Vec::new(), whole[..whole.len() - 2].to_vec(), whole.repeat(2), whole.repeat(3)];
        for damaged in flipped.chain(resized) {
            fs::write(copy.join(file), damaged).unwrap();
            assert_mentions(&inspect(&copy).await.unwrap_err(), &["damaged", file]);
        }
        fs::remove_file(copy.join(file)).unwrap();
        assert_mentions(&inspect(&copy).await.unwrap_err(), &[file]);
        fs::write(copy.join(file), whole).unwrap();
    }
    inspect(&copy).await.unwrap();
}

#[tokio::test]
async fn a_manifest_reads_alike_once_an_editor_or_a_transfer_has_saved_it_as_text() {
    let directory = tempfile::tempdir().unwrap();
    let copy = fixture(directory.path(), str::to_owned);
    let (clean, expected) =
        (fs::read_to_string(copy.join(FILES[0])).unwrap(), inspect(&copy).await.unwrap());
    let windows = clean.replace('\n', "\r\n");
    for text in [
        format!("\u{feff}{clean}"),
        format!("\u{feff}{windows}"),
        windows,
        clean.replace('\n', "\r"),
        format!("\n{}", clean.replace('\n', " \n\n")),
        clean.trim_end().into(),
    ] {
        fs::write(copy.join(FILES[0]), &text).unwrap();
        assert_eq!(inspect(&copy).await.unwrap(), expected, "{text:?}");
    }
    let wide = "\u{feff}".encode_utf16().chain(clean.encode_utf16()).flat_map(u16::to_le_bytes);
    fs::write(copy.join(FILES[0]), Vec::from_iter(wide)).unwrap();
    assert_mentions(&inspect(&copy).await.unwrap_err(), &["not UTF-8"]);
}

#[tokio::test]
async fn a_manifest_with_an_absurd_partition_count_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let edit = |text: &str| text.replacen(r#""partitions":1"#, r#""partitions":4000000000"#, 1);
    let error = inspect(&fixture(directory.path(), edit)).await.unwrap_err();
    assert_mentions(&error, &["fixture-counts-changelog", "wrongly"]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn the_fixture_restores_and_a_damaged_copy_changes_nothing() {
    let bed = Bed::kafka();
    let (input, output) = bed.in_and_out(1).await;
    bed.produce_keys(&input, 2, 4).await;
    // The input is another topic than the fixture's, which an id of 0 lets pass.
    let copy = fixture(bed.state.path(), |text| {
        let mut manifest: serde_json::Value =
            serde_json::from_str(&text.replace("fixture-in", &input)).unwrap();
        let topics = manifest["topics"].as_array_mut().unwrap();
        topics.iter_mut().find(|it| it["role"] == "input").unwrap()["id"] = json!("0");
        manifest.to_string()
    });
    let flags = format!("--from {} --execute", copy.display());
    command(&bed, "restore", &flags).await.unwrap();
    let under_way = raw("k0", "", 2000)
        .with_headers([("trace", Some(vec![7])), ("null", None)].into_iter().collect());
    assert_eq!(bed.records(&bed.name("counts-repartition")).await, [under_way]);
    let topology = counting_regrouped(&input, &output);
    finish(bed.start(&topology).await).await;
    let counts = BTreeMap::from([(b"k0".to_vec(), 5), (b"k1".to_vec(), 4)]);
    assert_eq!(rows(&bed, "counts").await, counts);

    let before = bed.broker().committed(&bed.id, &input).await;
    let mut part = fs::read(copy.join(FILES[1])).unwrap();
    *part.last_mut().unwrap() ^= 1;
    fs::write(copy.join(FILES[1]), part).unwrap();
    assert_mentions(
        &command(&bed, "restore", &flags).await.unwrap_err(),
        &["damaged", FILES[1], "checksum"],
    );
    assert_eq!(bed.broker().committed(&bed.id, &input).await, before);
    finish(bed.start(&topology).await).await;
    assert_eq!(rows(&bed, "counts").await, counts);

    // A file is in the folder's way.
    let (config, blocked) =
        (bed.config().build().unwrap(), Location::directory(copy.join(FILES[0])));
    let failure = Savepoint::create(&config, &blocked, QUIETLY).await.unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Storage);
    assert_mentions(&failure, &["cannot write", &blocked.to_string()]);

    // The application's own topics are all that a restore deletes.
    let mut longer = bed.sibling();
    longer.id = bed.name("v2");
    restore(&longer, &save(&bed).await, Restore::new()).await.unwrap();
    let plan = save(&bed).await.plan_restore(&config, Restore::new(), QUIETLY).await.unwrap();
    assert_eq!(plan.delete, ["counts-changelog", "counts-repartition"].map(|it| bed.name(it)));
}
