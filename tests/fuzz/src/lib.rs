//! One target for each parser. None may panic, and what one reads must be written back alike.

use std::time::Duration;

use arbitrary::Unstructured;
use millbeck_core::{Headers, RawRecord, Timestamp, TopicPartition};
use millbeck_runtime::sim;
use millbeck_stores::{
    ByteStore, Home, KeyRange, Layout, Log, Now, Selection, Shape, StoreSpec, Ttl, View,
};

/// Takes any bytes.
pub type Target = fn(&[u8]);

/// By the names of their folders in `seeds`.
pub const TARGETS: [(&str, Target); 8] = [
    ("batches", millbeck_wire::fuzz::batches),
    ("responses", millbeck_wire::fuzz::responses),
    ("formats", formats),
    ("offsets", sim::fuzz_offset_metadata),
    ("control", sim::fuzz_control_records),
    ("properties", sim::fuzz_properties),
    ("query", query),
    ("savepoint", |bytes| _ = sim::fuzz_savepoint(bytes)),
];

fn layouts() -> [Layout; 9] {
    let (size, retention) = (Duration::from_secs(1), Duration::from_secs(200));
    let [plain, window, duplicates, session, versioned] = [
        Shape::KeyValue,
        Shape::Window { size, retention, duplicates: false },
        Shape::Window { size, retention, duplicates: true },
        Shape::Session { retention },
        Shape::Versioned { retention },
    ]
    .map(Layout::plain);
    [
        plain,
        Layout { timestamped: true, ttl: Some(Ttl::stream_time(retention)), ..plain },
        Layout { indexed: true, ..plain },
        window,
        Layout { timestamped: true, indexed: true, ..window },
        duplicates,
        session,
        Layout { indexed: true, ..session },
        versioned,
    ]
}

fn store(layout: Layout, home: Home) -> ByteStore {
    let (name, log) = ("fuzzed".into(), Log::Changelog(TopicPartition::new("log", 0)));
    ByteStore::new(StoreSpec {
        name,
        layout,
        home,
        log,
        cached: false,
        log_headers: Headers::new(),
    })
}

/// The DSL's values, and any changelog of any kind of store. A store's layers and its base in
/// memory must make the same rows of it.
fn formats(bytes: &[u8]) {
    type Logged<'a> = (Option<&'a [u8]>, Option<&'a [u8]>, i64, Option<(bool, &'a [u8])>);
    millbeck_dsl::fuzz_formats(bytes);
    let mut input = Unstructured::new(bytes);
    let Ok(&layout) = input.choose(&layouts()) else { return };
    let mut stores = [Home::Memory, Home::File].map(|home| store(layout, home));
    while let (false, Ok((key, value, time, header))) =
        (input.is_empty(), input.arbitrary::<Logged>())
    {
        let mut record =
            RawRecord { key, value, timestamp: Timestamp::from_millis(time), ..Default::default() };
        if let Some((is_ttl, value)) = header {
            record.headers.push(
                if is_ttl { "millbeck.ttl.written" } else { "millbeck.timestamp.zero" },
                value,
            );
        }
        let [one, other] = stores.each_mut().map(|store| store.restore(record.clone()).is_ok());
        assert_eq!(one, other);
    }
    let [one, other] = stores.each_ref().map(|store| {
        let rows =
            store.scan(View::Committed, Selection::plain(KeyRange::default()), Now::default());
        rows.collect::<Result<Vec<_>, _>>().ok()
    });
    assert_eq!(one, other);
}

fn query(bytes: &[u8]) {
    thread_local! {
        static STORES: [ByteStore; 9] = layouts().map(filled);
    }
    STORES.with(|stores| sim::fuzz_query(bytes, stores));
}

fn filled(layout: Layout) -> ByteStore {
    let mut store = store(layout, Home::File);
    for (name, time) in [("a", 1), ("a", 150_000_i64), ("ab", 2), ("", 3)] {
        let times = match layout.shape {
            Shape::Window { .. } => [&time.to_be_bytes()[..], &[0; 4]].concat(),
            Shape::Session { .. } => time.to_be_bytes().repeat(2),
            _ => Vec::new(),
        };
        let (key, timestamp) = ([name.as_bytes(), &times].concat(), Timestamp::from_millis(time));
        let record =
            RawRecord { key: Some(&key), value: Some(&[0; 9]), timestamp, ..Default::default() };
        store.restore(record).expect("it is a record of this layout");
    }
    store
}

#[test]
fn every_seed_passes_whole_and_cut_short() {
    for (name, target) in TARGETS {
        let folder = std::fs::read_dir(format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR")));
        let seeds =
            Vec::from_iter(folder.unwrap().map(|it| std::fs::read(it.unwrap().path()).unwrap()));
        assert!(!seeds.is_empty(), "{name} has no seed");
        seeds.iter().for_each(|seed| (0..=seed.len()).for_each(|end| target(&seed[..end])));
    }
}

#[test]
fn a_savepoint_with_any_byte_changed_is_planned_or_refused() {
    let seed = include_bytes!("../seeds/savepoint/windows");
    assert_eq!(sim::fuzz_savepoint(seed), 2);
    let mut outcomes = [0; 3];
    for at in 0..seed.len() {
        let byte = [seed[at] ^ 1, b'0', b'9', 0xff][at % 4];
        outcomes[sim::fuzz_savepoint(&[&seed[..at], &[byte], &seed[at + 1..]].concat())] += 1;
    }
    // Much of the damage must get past the manifest's parser, or this would test little else.
    assert!(outcomes.iter().all(|&count| count > 10), "{outcomes:?}");
}
