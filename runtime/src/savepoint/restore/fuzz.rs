//! The fuzz target for a savepoint's files.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::Restore;
use super::census::Census;
use super::commits::Commits;
use super::counts::Counts;
use super::routes::Routes;
use crate::cluster::TopicInfo;
use crate::config::Config;
use crate::savepoint::manifest::Manifest;
use crate::savepoint::parts;

/// Planning takes time by the square of the partition counts, which would slow the fuzzer down.
const MOST_PARTITIONS: u32 = 16;

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    Config::builder("clone").bootstrap_servers("h:1").build().expect("it has all that is needed")
});

/// Takes a manifest's first line, a line end, and a decompressed part. The checksums are made to fit, so that damage
/// reaches the code behind them. Checks that reading and planning give a result or an error, and returns how many of
/// its two restores could be planned.
pub fn fuzz_savepoint(bytes: &[u8]) -> usize {
    drop(Manifest::parse(bytes));
    let mut halves = bytes.splitn(2, |&byte| byte == b'\n');
    let (body, part) = (halves.next().unwrap_or_default(), halves.next().unwrap_or_default());
    let checksum = format!("\n{{\"crc32\":{}}}", crc32fast::hash(body));
    let Ok(manifest) = Manifest::parse(&[body, checksum.as_bytes()].concat()) else { return 0 };
    let written = serde_json::to_string(&manifest).expect("a manifest encodes");
    assert_eq!(serde_json::from_str(&written).ok().as_ref(), Some(&manifest));
    if manifest.topics.iter().any(|topic| topic.partitions > MOST_PARTITIONS) {
        return 0;
    }
    [None, Some(3)].into_iter().filter(|&count| plan(&manifest, part, count).is_ok()).count()
}

fn plan(manifest: &Manifest, part: &[u8], partitions: Option<u32>) -> anyhow::Result<Commits> {
    let options = Restore { partitions, ..Restore::new() };
    let found = BTreeMap::from_iter(manifest.topics.iter().map(|topic| {
        let partitions = partitions.unwrap_or(topic.partitions);
        (topic.name.clone(), TopicInfo { id: topic.id, partitions, replicas: 1 })
    }));
    let counts = Counts::new(manifest, &found, &options)?;
    let routes = Routes::new(manifest, &counts, &options, &CONFIG)?;
    let mut census = Census::new(manifest, &counts);
    for record in parts::decode(manifest, part) {
        let (origin, record) = record?;
        census.add((manifest, &routes, &CONFIG), origin, &record)?;
    }
    Ok(Commits::new(manifest, (&counts, &routes, &census), &options, true)?)
}
