use std::any::Any;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use millbeck_core::{Codec, Serde, TopicPartition};
use millbeck_stores::StoreSpec;

use super::KeyValue;
use crate::task::TaskSettings;
use crate::topology::Id;

/// A store as the topology declares it.
#[derive(Clone)]
pub struct StorePlan {
    /// The store's name.
    pub name: Arc<str>,
    /// The changelog's own topic settings. `None` with no changelog.
    pub changelog_config: Option<BTreeMap<String, String>>,
    /// Whether the topics that feed the store must have equal partition counts.
    pub copartitioned: bool,
    pub(crate) id: Id,
    pub(crate) persistent: bool,
    pub(crate) cached: bool,
    /// Whether a serde writes nothing but null, so that every put would fail or delete.
    pub(crate) always_null: bool,
    pub(crate) codec: Arc<dyn Any + Send + Sync>,
}

impl StorePlan {
    /// The changelog's name, if there is one.
    pub fn changelog_topic(&self, application_id: &str) -> Option<String> {
        self.changelog_config.as_ref().map(|_| format!("{application_id}-{}-changelog", self.name))
    }

    /// How the task for `partition` keeps its part.
    pub fn spec(&self, settings: &TaskSettings, partition: u32) -> StoreSpec {
        let changelog = self.changelog_topic(&settings.application_id);
        StoreSpec {
            name: self.name.clone(),
            persistent: self.persistent,
            changelog: changelog.map(|topic| TopicPartition::new(topic, partition)),
            cached: self.cached && settings.record_cache,
        }
    }

    /// The store's serdes, if these are its types.
    pub fn codec<K: 'static, V: 'static>(&self) -> Option<&Codec<K, V>> {
        self.codec.downcast_ref()
    }
}

/// Describes a store of the kind `S`, for [`TopologyBuilder::store`](crate::topology::TopologyBuilder::store).
///
/// By default a store is on disk, has the changelog `<application.id>-<name>-changelog`, and has no
/// record cache.
#[must_use = "a store exists only once it is registered with `TopologyBuilder::store`"]
pub struct StoreBuilder<S>(Store<S>);

impl<K: Send + 'static, V: Send + 'static> StoreBuilder<KeyValue<K, V>> {
    /// A key-value store. Its name outlives the process: a new name means a new, empty store.
    pub fn key_value(name: &str, key: impl Serde<Item = K>, value: impl Serde<Item = V>) -> Self {
        let plan = StorePlan {
            name: name.into(),
            changelog_config: Some(BTreeMap::new()),
            copartitioned: true,
            id: Id::fresh(),
            persistent: true,
            cached: false,
            always_null: is_always_null(&key) || is_always_null(&value),
            codec: Arc::new(Codec::new(key, value)),
        };
        Self(Store { plan, kind: PhantomData })
    }
}

/// A type of no size has one value only.
fn is_always_null<S: Serde>(serde: &S) -> bool {
    size_of::<S::Item>() == 0 && serde.null().is_some_and(|item| serde.is_null(&item))
}

impl<S> StoreBuilder<S> {
    /// Keeps the whole store in memory. It is read from its changelog at every start.
    pub fn in_memory(mut self) -> Self {
        self.0.plan.persistent = false;
        self
    }

    /// Logs nothing to Kafka. The contents then stay behind when a task moves, and a crash can lose
    /// the writes of the last commit, so this is for what can be made again.
    pub fn without_changelog(mut self) -> Self {
        self.0.plan.changelog_config = None;
        self
    }

    /// Gives the store a changelog, and sets one of the topic settings with which that is created.
    pub fn changelog_config(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.plan.changelog_config.get_or_insert_default().insert(key.into(), value.into());
        self
    }

    /// Turns the record cache on: [`Context::on_change`](crate::Context::on_change) then sees each
    /// changed key once per commit. `statestore.cache.max.bytes=0` overrides this.
    pub fn with_cache(mut self) -> Self {
        self.0.plan.cached = true;
        self
    }

    /// Lets topics with different partition counts feed the store. That is otherwise an error at
    /// start, because one key would reach different parts of the store from each of them.
    pub fn without_copartitioning(mut self) -> Self {
        self.0.plan.copartitioned = false;
        self
    }

    pub(crate) fn finish(self) -> Store<S> {
        self.0
    }
}

/// A store that is registered on a topology: to attach to processors, and to look into from outside.
pub struct Store<S> {
    plan: StorePlan,
    kind: PhantomData<fn() -> S>,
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
