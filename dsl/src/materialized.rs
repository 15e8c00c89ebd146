use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use millbeck_core::Serde;
use millbeck_processor::store::{Backend, RowKind, StoreBuilder, StoreKind, StorePart};

use crate::data::{Data, Known, MaybeSerde, Unknown};

type OpenBackend = Arc<dyn Fn(&StorePart<'_>) -> Result<Box<dyn Backend>> + Send + Sync>;

#[derive(Clone)]
enum Home {
    File,
    Memory,
    Backend(OpenBackend),
}

#[derive(Clone)]
pub(crate) struct StoreOptions {
    pub name: String,
    home: Home,
    /// `None` with no changelog.
    changelog: Option<Vec<(String, String)>>,
    copartitioned: bool,
    pub cached: bool,
    pub retention: Option<Duration>,
    pub history: Option<Duration>,
}

impl StoreOptions {
    pub fn named(name: String) -> Self {
        let (home, changelog) = (Home::File, Some(Vec::new()));
        Self {
            name,
            home,
            changelog,
            copartitioned: true,
            cached: true,
            retention: None,
            history: None,
        }
    }

    /// Gives a store of any kind its home and its changelog.
    pub fn apply<S: StoreKind>(&self, store: StoreBuilder<S>) -> StoreBuilder<S> {
        let store = match self.home.clone() {
            Home::File => store,
            Home::Memory => store.in_memory(),
            Home::Backend(open) => store.backend(move |part| open(part)),
        };
        let store = if self.copartitioned { store } else { store.without_copartitioning() };
        let Some(settings) = &self.changelog else { return store.without_changelog() };
        settings.iter().fold(store, |store, (key, value)| store.changelog_config(key, value))
    }

    pub fn apply_with_cache<S: RowKind>(&self, store: StoreBuilder<S>) -> StoreBuilder<S> {
        self.apply(if self.cached { store.with_cache() } else { store })
    }
}

/// How a table's store is kept. A name converts to one.
///
/// By default the store is on disk, has the changelog `<application.id>-<name>-changelog`, and has
/// the record cache on, so that a key's changes go downstream once per commit. Its serdes are those
/// that travel with the stream, except that `aggregate` needs a [`value_serde`](Self::value_serde).
#[must_use]
pub struct Materialized<V, VS = Unknown> {
    pub(crate) options: StoreOptions,
    pub(crate) value: MaybeSerde<V>,
    serde: PhantomData<VS>,
}

millbeck_core::debug_by_name!(Materialized<V, VS>);

impl<V: Data> Materialized<V> {
    /// A store with this name, which outlives the process: a new name means a new, empty store.
    pub fn named(name: impl Into<String>) -> Self {
        Self {
            options: StoreOptions::named(name.into()),
            value: MaybeSerde::NONE,
            serde: PhantomData,
        }
    }

    /// The serde of an aggregate whose type is new.
    pub fn value_serde(self, serde: impl Serde<Item = V>) -> Materialized<V, Known> {
        Materialized { options: self.options, value: MaybeSerde::of(serde), serde: PhantomData }
    }
}

impl<V, VS> Materialized<V, VS> {
    /// As [`StoreBuilder::in_memory`].
    pub fn in_memory(mut self) -> Self {
        self.options.home = Home::Memory;
        self
    }

    /// As [`StoreBuilder::backend`].
    pub fn backend<B: Backend>(
        mut self,
        open: impl Fn(&StorePart<'_>) -> Result<B> + Send + Sync + 'static,
    ) -> Self {
        self.options.home = Home::Backend(Arc::new(move |part| Ok(Box::new(open(part)?))));
        self
    }

    /// As [`StoreBuilder::without_changelog`].
    pub fn without_changelog(mut self) -> Self {
        self.options.changelog = None;
        self
    }

    /// As [`StoreBuilder::changelog_config`].
    pub fn changelog_config(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.changelog.get_or_insert_default().push((key.into(), value.into()));
        self
    }

    /// As [`StoreBuilder::without_copartitioning`]. Java allows that for an aggregate of merged streams.
    pub fn without_copartitioning(mut self) -> Self {
        self.options.copartitioned = false;
        self
    }

    /// Hands every change downstream at once.
    pub fn without_cache(mut self) -> Self {
        self.options.cached = false;
        self
    }

    /// How long windows or sessions stay in the store. The default is the least that they need.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.options.retention = Some(retention);
        self
    }

    /// Makes an unwindowed table versioned. A stream then joins to the row as it was at its record's
    /// time, and an update that comes out of order does not replace a later one. It has no cache.
    pub fn versioned(mut self, history_retention: Duration) -> Self {
        self.options.history = Some(history_retention);
        self
    }
}

impl<V: Data> From<&str> for Materialized<V> {
    fn from(name: &str) -> Self {
        Self::named(name)
    }
}

impl<V: Data> From<String> for Materialized<V> {
    fn from(name: String) -> Self {
        Self::named(name)
    }
}
