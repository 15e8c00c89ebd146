//! `StoreBuilder`, which declares a store, and `Store`, which stands for it once it is registered. Both wrap
//! a `StorePlan`: the fixed description that all of the store's tasks share.

use std::any::{TypeId, type_name};
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use millbeck_core::serdes::Unit;
use millbeck_core::{Codec, Headers, Serde};
use millbeck_stores::{Backend, Home, Layout, Shape, StorePart, Ttl};

use super::timers::WithDue;
use super::timestamped::WithTimestamp;
use super::{KeyValue, ReadOnly, Sessions, Timer, Timestamped, Versions, Windows};
use crate::access::{RowKind, StoreKind};
use crate::plan::{Backing, Id, StorePlan, WindowGrid};

/// Describes a store of the kind `S`, for [`TopologyBuilder::store`](crate::topology::TopologyBuilder::store).
///
/// By default a store is on disk, has the changelog `<application.id>-<name>-changelog`, and has no
/// record cache. Its name outlives the process: a new name means a new, empty store.
///
/// [`KeyValue`] shows how a processor attaches a store and uses it.
///
/// ```
/// use millbeck::serdes::{I64, Utf8};
/// use millbeck::{StoreBuilder, Topology};
///
/// let totals = StoreBuilder::key_value("totals", Utf8, I64)
///     .with_cache()
///     .changelog_config("min.insync.replicas", "2");
/// let mut builder = Topology::builder();
/// let totals = builder.store(totals);
/// assert_eq!(totals.name(), "totals");
/// ```
#[must_use = "a store exists only once it is registered with `TopologyBuilder::store`"]
pub struct StoreBuilder<S>(Store<S>);

millbeck_core::debug_by_name!(StoreBuilder<S>);

impl<K: Send + 'static, V: Send + 'static> StoreBuilder<KeyValue<K, V>> {
    /// A key-value store.
    pub fn key_value(name: &str, key: impl Serde<Item = K>, value: impl Serde<Item = V>) -> Self {
        Self::plain(name, Shape::KeyValue, key, value)
    }

    /// Lets each key live for a time after its last put. No read gives a key that has expired. The key is
    /// deleted at most about a tenth of the TTL later, and the changelog and
    /// [`Context::on_change`](crate::Context::on_change) see that deletion.
    ///
    /// ```
    /// use std::time::Duration;
    /// use millbeck::{StoreBuilder, TestDriver, Ttl, serdes::Utf8};
    /// # use millbeck::{Context, Processor, Record};
    /// # struct Idle;
    /// # impl Processor for Idle {
    /// #     type In = Record<String, String>;
    /// #     type Out = ();
    /// #     fn process(&mut self, _: &mut Context<'_, Self>, _: Self::In) -> millbeck::Result<()> { Ok(()) }
    /// # }
    /// # let mut builder = millbeck::Topology::builder();
    ///
    /// let hour = Duration::from_secs(3600);
    /// let store = builder.store(StoreBuilder::key_value("tokens", Utf8, Utf8).ttl(Ttl::wall_clock(hour)));
    /// # let input = builder.source("input", Utf8, Utf8);
    /// # let mut node = builder.processor("idle", input);
    /// # let _ = (node.attach(&store), node.build(|| Idle));
    /// let mut driver = TestDriver::new(&builder.build()?)?;
    ///
    /// driver.store(&store).put(&"alice".into(), &"f00d".into())?;
    /// driver.advance_wall_clock(hour / 2)?;
    /// assert_eq!(driver.store(&store).get(&"alice".into())?, Some("f00d".into()));
    /// driver.advance_wall_clock(hour)?;
    /// assert_eq!(driver.store(&store).get(&"alice".into())?, None);
    /// # millbeck::Result::<()>::Ok(())
    /// ```
    pub fn ttl(mut self, ttl: Ttl) -> Self {
        self.0.plan.layout.ttl = Some(ttl);
        self
    }
}

impl<K: Send + 'static, V: Send + 'static> StoreBuilder<KeyValue<K, Timestamped<V>>> {
    /// A key-value store whose values each have a timestamp.
    pub fn timestamped_key_value(
        name: &str,
        key: impl Serde<Item = K>,
        value: impl Serde<Item = V>,
    ) -> Self {
        Self::timestamped(name, Shape::KeyValue, key, value)
    }
}

impl<K: Send + 'static, V: Send + 'static> StoreBuilder<KeyValue<K, Timer<V>>> {
    /// A store of timers: each key has a value and a due time. [`Timer`] has an example.
    pub fn timers(name: &str, key: impl Serde<Item = K>, value: impl Serde<Item = V>) -> Self {
        let always_null = is_always_null(&value);
        let mut builder = Self::plain(name, Shape::KeyValue, key, WithDue(value));
        builder.0.plan.always_null |= always_null;
        builder.indexed()
    }
}

impl<K: Send + 'static, V: Send + 'static> StoreBuilder<Windows<K, V>> {
    /// A store of windows that last `size`. `retention` counts from a window's start, so it must be
    /// at least `size`, plus however late a record may be.
    pub fn window(
        name: &str,
        key: impl Serde<Item = K>,
        value: impl Serde<Item = V>,
        size: Duration,
        retention: Duration,
    ) -> Self {
        Self::plain(name, Shape::Window { size, retention, duplicates: false }, key, value)
    }

    /// Also indexes the windows by time, for [`Windows::by_time`]. The index costs a second row for each
    /// window on disk, and nothing in the changelog.
    pub fn with_time_index(self) -> Self {
        self.indexed()
    }

    /// Makes each put add a value to its window, rather than replace one. The record cache is then off.
    pub fn with_duplicates(mut self) -> Self {
        if let Shape::Window { duplicates, .. } = &mut self.0.plan.layout.shape {
            *duplicates = true;
        }
        self
    }
}

impl<K: Send + 'static, V: Send + 'static> StoreBuilder<Windows<K, Timestamped<V>>> {
    /// As [`window`](Self::window), with values that each have a timestamp.
    pub fn timestamped_window(
        name: &str,
        key: impl Serde<Item = K>,
        value: impl Serde<Item = V>,
        size: Duration,
        retention: Duration,
    ) -> Self {
        Self::timestamped(name, Shape::Window { size, retention, duplicates: false }, key, value)
    }
}

impl<K: Send + 'static, V: Send + 'static> StoreBuilder<Sessions<K, V>> {
    /// A store of sessions. `retention` counts from a session's end, so it must be more than the
    /// gap that ends a session, plus however late a record may be.
    pub fn session(
        name: &str,
        key: impl Serde<Item = K>,
        value: impl Serde<Item = V>,
        retention: Duration,
    ) -> Self {
        Self::plain(name, Shape::Session { retention }, key, value)
    }

    /// Also indexes the sessions by time, for [`Sessions::by_time`]. The index costs a second row for each
    /// session on disk, and nothing in the changelog.
    pub fn with_time_index(self) -> Self {
        self.indexed()
    }
}

impl<K: Send + 'static, V: Send + 'static> StoreBuilder<Versions<K, V>> {
    /// A store that keeps each key's past values, and accepts out-of-order writes, for `history_retention`.
    pub fn versioned(
        name: &str,
        key: impl Serde<Item = K>,
        value: impl Serde<Item = V>,
        history_retention: Duration,
    ) -> Self {
        Self::plain(name, Shape::Versioned { retention: history_retention }, key, value)
    }
}

impl<S: RowKind> StoreBuilder<S> {
    /// Turns the record cache on: [`Context::on_change`](crate::Context::on_change) then sees each
    /// changed row once per commit. `statestore.cache.max.bytes=0` overrides this.
    pub fn with_cache(mut self) -> Self {
        self.0.plan.cached = true;
        self
    }
}

/// Whether a serde writes nothing but null, as `Ignore` does. A zero-sized type has only one value, so
/// testing that value is enough.
fn is_always_null<S: Serde>(serde: &S) -> bool {
    size_of::<S::Item>() == 0 && serde.null().is_some_and(|item| serde.is_null(&item))
}

fn kind_of<S: 'static>() -> (TypeId, &'static str) {
    (TypeId::of::<S>(), type_name::<S>())
}

impl<S: 'static> StoreBuilder<S> {
    /// A store with the default settings, whose values have no timestamps.
    fn plain(name: &str, shape: Shape, key: impl Serde, value: impl Serde) -> Self {
        let always_null = is_always_null(&key) || is_always_null(&value);
        let codec = Arc::new(Codec::new(key, value));
        let plan = StorePlan {
            name: name.into(),
            layout: Layout::plain(shape),
            backing: Backing::Changelog(BTreeMap::new()),
            copartitioned: true,
            read_only: false,
            logged_last: false,
            log_headers: Headers::new(),
            id: Id::fresh(),
            kind: kind_of::<S>(),
            home: Home::File,
            cached: false,
            has_record_keys: false,
            record_key_start: None,
            commits_time: false,
            caches_only_exactly_once: false,
            grid: None,
            has_several_inputs: false,
            always_null,
            serdes: codec.clone(),
            codec,
        };
        Self(Store { plan, kind: PhantomData })
    }

    fn timestamped(name: &str, shape: Shape, key: impl Serde, value: impl Serde) -> Self {
        let always_null = is_always_null(&value);
        let mut builder = Self::plain(name, shape, key, WithTimestamp(value));
        builder.0.plan.always_null |= always_null;
        builder.0.plan.layout.timestamped = true;
        builder
    }

    fn indexed(mut self) -> Self {
        self.0.plan.layout.indexed = true;
        self
    }

    /// Keeps the whole store in memory, outside the memory budget. It is read from its changelog at
    /// every start.
    pub fn in_memory(mut self) -> Self {
        self.0.plan.home = Home::Memory;
        self
    }

    /// Keeps the store in a [`Backend`] of your own rather than in redb. `open` is called, on a thread that
    /// may block, for each task that this instance takes. The test driver never calls it.
    pub fn backend<B: Backend>(
        mut self,
        open: impl Fn(&StorePart<'_>) -> Result<B> + Send + Sync + 'static,
    ) -> Self {
        self.0.plan.home = Home::Backend(Arc::new(move |part| Ok(Arc::new(open(part)?))));
        self
    }

    /// Gives the store no changelog. The contents then stay behind when a task moves, and a crash can lose
    /// the writes of the last commit. So use this only for data that can be computed again.
    pub fn without_changelog(mut self) -> Self {
        self.0.plan.backing = Backing::None;
        self
    }

    /// Gives the store a changelog, and sets one of the topic settings with which the changelog is created.
    pub fn changelog_config(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        let mut settings = match self.0.plan.backing {
            Backing::Changelog(settings) => settings,
            _ => BTreeMap::new(),
        };
        settings.insert(key.into(), value.into());
        self.0.plan.backing = Backing::Changelog(settings);
        self
    }

    /// Puts a header on each changelog record that has a value, for another reader of that topic.
    #[doc(hidden)]
    pub fn changelog_header(mut self, name: &str, value: impl Into<Vec<u8>>) -> Self {
        self.0.plan.log_headers.push(name, value);
        self
    }

    /// Restores the store from an input topic of its task, up to the committed offset, and gives it no
    /// changelog. The store's processors must put each record of that topic unchanged, and nothing else.
    pub fn restored_from(mut self, topic: &str) -> Self {
        self.0.plan.backing = Backing::Source(topic.into());
        self
    }

    /// Allows equal keys to reach the store in different tasks, which is otherwise an error. That happens
    /// when its topics have different partition counts or partitioners, or after a change of key.
    pub fn without_copartitioning(mut self) -> Self {
        self.0.plan.copartitioned = false;
        self
    }

    /// Writes this store's changelog after the other changelogs, under at-least-once processing. Use it for
    /// a store that marks records as handled: a crash then cannot keep a record's mark and lose its
    /// effects.
    pub fn logged_last(mut self) -> Self {
        self.0.plan.logged_last = true;
        self
    }

    /// With `true`, a row that is exactly as old as the retention is still retained. An operator needs that
    /// extra millisecond if its windows include both their start and their end.
    #[doc(hidden)]
    pub fn keeping_boundary(mut self, keeps: bool) -> Self {
        self.0.plan.layout.keeps_boundary = keeps;
        self
    }

    /// Declares that the store's keys are those of the records that reach it, so equal keys must go to one
    /// task.
    #[doc(hidden)]
    pub fn with_record_keys(mut self) -> Self {
        self.0.plan.has_record_keys = true;
        self.with_record_keys_from(0)
    }

    /// Declares that each key is `start` bytes and then the key of a record that reached the store, so that a
    /// savepoint can tell which task a row belongs to.
    #[doc(hidden)]
    pub fn with_record_keys_from(mut self, start: usize) -> Self {
        self.0.plan.record_key_start = Some(start);
        self
    }

    /// Has the task always commit the store's time, so that a restore expires nothing by rows that were logged
    /// ahead of the offsets. Use this where a replay under at-least-once needs the store's older rows.
    #[doc(hidden)]
    pub fn committing_time(mut self, commits: bool) -> Self {
        self.0.plan.commits_time = commits;
        self
    }

    /// Turns the record cache off under at-least-once. A replay there can merge other updates than the first
    /// run did, and so never take back one that the first run has emitted.
    #[doc(hidden)]
    pub fn caching_only_exactly_once(mut self, only: bool) -> Self {
        self.0.plan.caches_only_exactly_once = only;
        self
    }

    /// Describes the windows of a window store, if they are not simply aligned to the epoch.
    #[doc(hidden)]
    pub fn with_grid(mut self, grid: Option<WindowGrid>) -> Self {
        self.0.plan.grid = grid;
        self
    }

    /// Makes this the store that `promise` stands for.
    ///
    /// # Errors
    /// If the promise is of another kind of store. The error is the name of this store's kind.
    #[doc(hidden)]
    pub fn keep_promise(&mut self, promise: &StorePlan) -> Result<(), String> {
        self.0.plan.id = promise.id;
        let is_right = promise.kind.0 == TypeId::of::<ReadOnly<S>>();
        if is_right { Ok(()) } else { Err(self.0.plan.kind_name()) }
    }

    /// Ends the declaration. `name` maps the store's name to its final one, for a rename.
    pub(crate) fn finish(mut self, name: impl FnOnce(&str) -> String) -> Store<S> {
        self.0.plan.name = name(&self.0.plan.name).into();
        self.0
    }

    /// Makes this a store that a topic fills, and that processors only read.
    pub(crate) fn read_only(self, backing: Backing) -> StoreBuilder<ReadOnly<S>> {
        StoreBuilder(Store {
            plan: StorePlan {
                backing,
                read_only: true,
                kind: kind_of::<ReadOnly<S>>(),
                ..self.0.plan
            },
            kind: PhantomData,
        })
    }
}

/// A store that is registered on a topology: to attach to processors, and to look into from outside.
pub struct Store<S> {
    plan: StorePlan,
    kind: PhantomData<fn() -> S>,
}

impl<S: 'static> Store<S> {
    pub(crate) fn of_plan(plan: &StorePlan) -> Option<Self> {
        (plan.kind.0 == TypeId::of::<S>()).then(|| Self { plan: plan.clone(), kind: PhantomData })
    }
}

impl<S: 'static> Store<ReadOnly<S>> {
    /// Stands for a store that is registered later, through `StoreBuilder::keep_promise`. Only its id and
    /// its kind are those of the real store. `earlier` is another promise of the same store.
    #[doc(hidden)]
    pub fn promised(name: &str, earlier: Option<&StorePlan>) -> Self {
        let mut store = StoreBuilder::plain(name, Shape::KeyValue, Unit, Unit).0;
        store.plan.read_only = true;
        store.plan.id = earlier.map_or(store.plan.id, |it| it.id);
        store
    }
}

impl<S: StoreKind> Store<S> {
    /// The handle that `attach` gives.
    #[doc(hidden)]
    pub fn handle(&self) -> S {
        S::handle(self.plan.id)
    }
}

impl<S> Store<S> {
    /// The store's name.
    pub fn name(&self) -> &str {
        &self.plan.name
    }

    #[doc(hidden)]
    pub fn plan(&self) -> &StorePlan {
        &self.plan
    }
}

/// A [`Store`] with its kind erased, for [`attach_any`](crate::topology::ProcessorBuilder::attach_any).
#[derive(Clone, Debug)]
pub struct AnyStore {
    pub(crate) id: Id,
    pub(crate) name: Arc<str>,
    /// Whether the processor can only read the store, which something else fills.
    pub(crate) read_only: bool,
}

impl AnyStore {
    /// The store's name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl<S> From<&Store<S>> for AnyStore {
    fn from(store: &Store<S>) -> Self {
        Self { id: store.plan.id, name: store.plan.name.clone(), read_only: store.plan.read_only }
    }
}

impl<S> Clone for Store<S> {
    fn clone(&self) -> Self {
        Self { plan: self.plan.clone(), kind: PhantomData }
    }
}

impl<S> std::fmt::Debug for Store<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Store").field(&self.plan.name).finish()
    }
}
