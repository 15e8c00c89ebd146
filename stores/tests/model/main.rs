//! Every kind of store against a plain model, through commits, aborts, checkpoints, crashes and restores.

mod backend;
mod plain;
mod world;

use std::time::Duration;

use millbeck_core::{Timestamp, TopicPartition};
use millbeck_stores::{ByteStore, Home, Layout, Log, Shape, Slot, Stamp, StoreSpec, Ttl};

use crate::world::{Place, World};

/// Longer than a segment, so that reads span several.
const RETENTION: Duration = Duration::from_secs(150);

fn agrees(layout: Layout) {
    let seeds = std::env::var("MODEL_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        for place in [Place::File, Place::Memory, Place::Backend] {
            println!("seed {seed}, {place:?}");
            World::new(layout, place, seed).run(500);
        }
    }
}

fn window(duplicates: bool) -> Layout {
    Layout::plain(Shape::Window { size: Duration::from_secs(1), retention: RETENTION, duplicates })
}

#[test]
fn key_value() {
    agrees(Layout::plain(Shape::KeyValue));
}

#[test]
fn a_row_that_was_read_stays_in_memory_and_current_while_there_is_room() {
    let mut world = World::new(Layout::plain(Shape::KeyValue), Place::Backend, 0);
    let (old, new, room) = (Some(b"old".to_vec()), Some(b"new".to_vec()), 1 << 20);
    world.bury(old.as_deref());
    assert_eq!(world.read_within(room), (old.clone(), 1));
    assert_eq!(world.read_within(room), (old, 0));
    world.bury(None);
    assert_eq!(world.read_within(room), (None, 0));
    world.bury(new.as_deref());
    assert_eq!(world.read_within(room), (new.clone(), 0));
    assert_eq!(world.read_within(0), (new.clone(), 1));
    assert_eq!(world.read_within(0), (new, 1));
}

#[test]
fn timestamped_key_value() {
    agrees(Layout { timestamped: true, ..Layout::plain(Shape::KeyValue) });
}

#[test]
fn key_value_with_a_ttl_by_stream_time() {
    agrees(Layout { ttl: Some(Ttl::stream_time(RETENTION)), ..Layout::plain(Shape::KeyValue) });
}

#[test]
fn timestamped_key_value_with_a_ttl_by_the_wall_clock() {
    agrees(Layout {
        timestamped: true,
        ttl: Some(Ttl::wall_clock(RETENTION)),
        ..Layout::plain(Shape::KeyValue)
    });
}

#[test]
fn windows() {
    agrees(window(false));
}

#[test]
fn timestamped_windows() {
    agrees(Layout { timestamped: true, ..window(false) });
}

#[test]
fn windows_with_duplicates() {
    agrees(window(true));
}

#[test]
fn sessions() {
    agrees(Layout::plain(Shape::Session { retention: RETENTION }));
}

#[test]
fn versions() {
    agrees(Layout::plain(Shape::Versioned { retention: RETENTION }));
}

#[test]
fn versions_with_no_history() {
    agrees(Layout::plain(Shape::Versioned { retention: Duration::ZERO }));
}

#[test]
fn with_a_time_index() {
    for layout in [
        Layout::plain(Shape::KeyValue),
        window(false),
        window(true),
        Layout::plain(Shape::Session { retention: RETENTION }),
    ] {
        agrees(Layout { indexed: true, ..layout });
    }
}

#[test]
fn a_session_that_grows_between_two_commits_is_logged_and_forwarded_once() {
    let shape = Shape::Session { retention: RETENTION };
    let mut store = ByteStore::new(StoreSpec {
        name: "s".into(),
        layout: Layout { indexed: true, ..Layout::plain(shape) },
        home: Home::Memory,
        log: Log::Changelog(TopicPartition::new("log", 0)),
        cached: true,
        log_headers: Default::default(),
    });
    let (slot, stamp) =
        (|end| Slot { key: b"k", time: Timestamp::from_millis(end), tie: 0 }, Stamp::default());
    store.watch();
    store.put_slot(slot(0), Some(&[0]), &stamp).unwrap();
    let mut grow = |ends: std::ops::Range<u8>| {
        for end in ends {
            store
                .move_slot(slot(end.into()), slot(i64::from(end) + 1), Some(&[end + 1]), &stamp)
                .unwrap();
        }
        let layout = store.spec().layout;
        let changes = store.take_changes().map(|it| {
            (layout.times(&it.key).0.as_millis(), it.old.map(|it| it[0]), it.new.map(|it| it[0]))
        });
        let (changes, logged) = (Vec::from_iter(changes), store.seal());
        store.commit();
        (changes, logged.early.len(), logged.late.len())
    };
    assert_eq!(grow(0..50), (vec![(50, None, Some(50))], 1, 0));
    assert_eq!(grow(50..99), (vec![(50, Some(50), None), (99, None, Some(99))], 1, 1));
}
