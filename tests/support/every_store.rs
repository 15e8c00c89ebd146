//! A topology with every kind of store in every home. Each output is a digest of what one store
//! held, and each write depends on what was read, so a row that is lost or revived shows from then on.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use millbeck::serdes::{I64, Utf8};
use millbeck::{
    Context, KeyValue, Node, Processor, ReadOnly, Record, Result, Sessions, Store, StoreBuilder,
    StoreKind, Timestamp, Timestamped, Topology, TopologyBuilder, Ttl, Versions, Windows,
};

#[path = "../../examples/sqlite_backend/sqlite.rs"]
pub mod sqlite;

type Event = Record<String, i64>;

trait Used: StoreKind + Sync {
    /// Reads the store, changes it, and gives a digest of what it read.
    fn touch(store: &mut Self::View<'_>, event: &Event) -> Result<i64>;
}

const SIZE: Duration = Duration::from_secs(20);
const RETENTION: Duration = Duration::from_secs(130);

struct User<S>(String, S);

impl<S: Used> Processor for User<S> {
    type In = Event;
    type Out = Event;

    fn process(&mut self, ctx: &mut Context<'_, Self>, event: Event) -> Result<()> {
        let digest = S::touch(&mut ctx.store(self.1), &event)?;
        ctx.forward(event.with_key(self.0.clone()).with_value(digest))
    }
}

fn digest(read: impl Hash) -> i64 {
    let mut hasher = DefaultHasher::new();
    read.hash(&mut hasher);
    hasher.finish().cast_signed()
}

/// Up to a little more than the retention before the event.
fn late(event: &Event) -> Timestamp {
    event.timestamp - Duration::from_secs(event.value.unsigned_abs() % 140)
}

fn window_start(event: &Event) -> Timestamp {
    Timestamp::from_millis(late(event).as_millis() / 20_000 * 20_000)
}

fn deletes(event: &Event) -> bool {
    event.value % 7 == 0
}

impl Used for KeyValue<String, i64> {
    fn touch(store: &mut Self::View<'_>, event: &Event) -> Result<i64> {
        let read =
            digest((store.get(&event.key)?, store.range(event.key.clone()..).nth(1).transpose()?));
        if deletes(event) { store.delete(&event.key) } else { store.put(&event.key, &read) }?;
        Ok(read)
    }
}

impl Used for KeyValue<String, Timestamped<i64>> {
    fn touch(store: &mut Self::View<'_>, event: &Event) -> Result<i64> {
        let value = digest(store.get(&event.key)?.map(|found| (found.value, found.timestamp)));
        store.put(&event.key, &Timestamped { value, timestamp: late(event) })?;
        Ok(value)
    }
}

impl Used for Windows<String, i64> {
    fn touch(store: &mut Self::View<'_>, event: &Event) -> Result<i64> {
        let (key, start) = (&event.key, window_start(event));
        let all = store.fetch_range(key, ..).collect::<Result<Vec<_>>>()?;
        let read = digest((store.fetch(key, start)?, all));
        if deletes(event) { store.delete(key, start) } else { store.put(key, start, &read) }?;
        Ok(read)
    }
}

impl Used for Windows<String, Timestamped<i64>> {
    fn touch(store: &mut Self::View<'_>, event: &Event) -> Result<i64> {
        let (key, start) = (&event.key, window_start(event));
        let value = digest(store.fetch(key, start)?.map(|found| (found.value, found.timestamp)));
        store.put(key, start, &Timestamped { value, timestamp: late(event) })?;
        Ok(value)
    }
}

impl Used for Sessions<String, i64> {
    fn touch(store: &mut Self::View<'_>, event: &Event) -> Result<i64> {
        let (key, time) = (&event.key, late(event));
        let merged = store.find(key, time - SIZE..=time + SIZE).collect::<Result<Vec<_>>>()?;
        let (mut start, mut end) = (time, time);
        for (session, _) in &merged {
            store.delete(key, session.start, session.end)?;
            (start, end) = (start.min(session.start), end.max(session.end));
        }
        store.put(key, start, end, &digest(&merged))?;
        Ok(digest(merged))
    }
}

impl Used for Versions<String, i64> {
    fn touch(store: &mut Self::View<'_>, event: &Event) -> Result<i64> {
        let (key, time) = (&event.key, late(event));
        let found = [store.get(key)?, store.get_as_of(key, time)?];
        let read =
            digest(found.map(|found| found.map(|it| (it.value, it.valid_from, it.valid_to))));
        if deletes(event) { store.delete(key, time) } else { store.put(key, time, &read) }?;
        Ok(read)
    }
}

impl Used for ReadOnly<KeyValue<String, i64>> {
    fn touch(store: &mut Self::View<'_>, event: &Event) -> Result<i64> {
        Ok(digest(store.get(&event.key)?))
    }
}

struct Wiring {
    builder: TopologyBuilder,
    events: Node<Event>,
    digests: Vec<Node<Event>>,
}

impl Wiring {
    fn attach<S: Used>(&mut self, store: Store<S>) {
        let name = store.name().to_owned();
        let mut node = self.builder.processor(&name, self.events.clone());
        let handle = node.attach(&store);
        self.digests.push(node.build(move || User(name.clone(), handle)));
    }

    fn in_every_home<S: Used>(&mut self, kind: &str, new: impl Fn(&str) -> StoreBuilder<S>) {
        let stores = [
            new(kind),
            new(&format!("{kind}-memory")).in_memory(),
            new(&format!("{kind}-sqlite"))
                .backend(|part| sqlite::Sqlite::open(&part.directory.join("db"))),
        ];
        for store in stores {
            let store = self.builder.store(store);
            self.attach(store);
        }
    }
}

/// Reads `<id>-in`, `<id>-table` and `<id>-global`, and writes `<id>-out`, keyed by store.
pub fn topology(id: &str) -> Topology {
    let mut builder = Topology::builder();
    let events = builder.source(format!("{id}-in"), Utf8, I64);
    let mut wiring = Wiring { builder, events, digests: Vec::new() };
    let plain = |name: &str| StoreBuilder::key_value(name, Utf8, I64);
    let stamped = |name: &str| StoreBuilder::timestamped_key_value(name, Utf8, I64);
    let window = |name: &str| StoreBuilder::window(name, Utf8, I64, SIZE, RETENTION);
    let (short, long) = (Ttl::stream_time(SIZE), Ttl::wall_clock(Duration::from_secs(86_400)));
    wiring.in_every_home("plain", plain);
    wiring.in_every_home("stamped", stamped);
    wiring.in_every_home("ttl", |name| plain(name).ttl(short));
    wiring.in_every_home("stamped-ttl", |name| stamped(name).ttl(short));
    wiring.in_every_home("wall-ttl", |name| plain(name).ttl(long));
    wiring.in_every_home("window", window);
    wiring.in_every_home("duplicates", |name| window(name).with_duplicates());
    wiring.in_every_home("stamped-window", |name| {
        StoreBuilder::timestamped_window(name, Utf8, I64, SIZE, RETENTION)
    });
    wiring.in_every_home("session", |name| StoreBuilder::session(name, Utf8, I64, RETENTION));
    wiring.in_every_home("versioned", |name| StoreBuilder::versioned(name, Utf8, I64, RETENTION));
    let table = wiring.builder.read_only_store(&format!("{id}-table"), plain("table"));
    wiring.attach(table);
    let global = wiring.builder.global_store(&format!("{id}-global"), plain("global"));
    wiring.attach(global);

    let Wiring { mut builder, digests, .. } = wiring;
    builder.sink(format!("{id}-out"), digests.into_iter().reduce(Node::merge).unwrap(), Utf8, I64);
    builder.build().unwrap()
}
