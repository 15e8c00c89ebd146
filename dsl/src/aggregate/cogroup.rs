//! Several grouped streams, of any value types, folded into one aggregate.

use std::sync::Arc;

use anyhow::Result;
use millbeck_core::Record;
use millbeck_processor::store::Windowed;

use super::{
    FixedWindows, Fold, Grouped, SessionWindows, WindowKind, WindowedStream, fold, never_merged,
};
use crate::data::{Data, Known, MaybeSerde};
use crate::graph::Role;
use crate::materialized::Materialized;
use crate::stream::Stream;
use crate::table::Table;

type AddOne<K, A> = Arc<dyn Fn(&K, A) -> Result<A> + Send + Sync>;

/// A value of any input, with its type forgotten.
#[derive(Clone)]
struct Part<K, A> {
    input: usize,
    is_null: bool,
    add: AddOne<K, A>,
}

/// Gives an input's parts, given its number and the name for its repartition.
type Input<K, A> = Box<dyn FnOnce(usize, &str) -> Stream<K, Part<K, A>>>;

/// Grouped streams that each have their own way to add to one aggregate.
///
/// They must have as many partitions as each other. Of those whose keys have changed, all but one
/// must be [named](Grouped::named), since each has a repartition topic.
#[must_use]
pub struct Cogrouped<K, A> {
    first: Input<K, A>,
    others: Vec<Input<K, A>>,
}

millbeck_core::debug_by_name!(Cogrouped<K, A>);

impl<K: Data, V: Data> Grouped<K, V> {
    /// Starts a cogroup, to which this stream's values are added with `add`.
    pub fn cogroup<A: Data>(
        &self,
        add: impl Fn(&K, &V, A) -> Result<A> + Send + Sync + 'static,
    ) -> Cogrouped<K, A> {
        let (stream, serde, add) = (self.stream.clone(), self.stream.value.known(), Arc::new(add));
        let first = move |input, name: &str| {
            let handle = stream.partitioned(name).then(
                "cogroup",
                Role::Stateless,
                move |ctx, record: Record<K, V>| {
                    let (is_null, add) = (serde.is_null(&record.value), add.clone());
                    ctx.forward(record.map_value(|value| Part {
                        input,
                        is_null,
                        add: Arc::new(move |key, sum| add(key, &value, sum)),
                    }))
                },
            );
            Stream::new(handle, stream.key, MaybeSerde::NONE, false)
        };
        Cogrouped { first: Box::new(first), others: Vec::new() }
    }
}

impl<K: Data, A: Data> Cogrouped<K, A> {
    /// One more stream, whose values are added with `add`.
    pub fn cogroup<V: Data>(
        mut self,
        other: &Grouped<K, V>,
        add: impl Fn(&K, &V, A) -> Result<A> + Send + Sync + 'static,
    ) -> Self {
        self.others.push(other.cogroup(add).first);
        self
    }

    /// As [`Grouped::aggregate`].
    pub fn aggregate(
        self,
        initial: impl Fn() -> A + Send + Sync + 'static,
        store: Materialized<A, Known>,
    ) -> Table<K, A> {
        let (parts, how) = self.merged(initial, never_merged, store);
        fold(&parts, how)
    }

    /// Aggregates window by window.
    pub fn windowed_by<W: WindowKind>(self, windows: W) -> WindowedCogrouped<K, A, W> {
        WindowedCogrouped(self, windows)
    }

    #[allow(clippy::type_complexity, reason = "it is taken apart at once")]
    fn merged(
        self,
        initial: impl Fn() -> A + Send + Sync + 'static,
        merge: impl Fn(&K, A, A) -> Result<A> + Send + Sync + 'static,
        store: Materialized<A, Known>,
    ) -> (Stream<K, Part<K, A>>, Fold<K, Part<K, A>, A>) {
        let (name, inputs) = (store.options.name.clone(), 1 + self.others.len());
        let first = (self.first)(0, &name);
        let parts = self
            .others
            .into_iter()
            .zip(1..)
            .fold(first, |all, (input, number)| all.merge(&input(number, &name)));
        let add = |key: &K, part: &Part<K, A>, sum| (part.add)(key, sum);
        let fold = Fold::aggregate(&MaybeSerde::NONE, initial, add, merge, store);
        (
            parts,
            Fold {
                is_null: Arc::new(|part| part.is_null),
                inputs: (inputs, |part| part.input),
                ..fold
            },
        )
    }
}

/// A cogroup with its windows. As in Java, whether a record is late depends on its own input's time.
#[must_use]
pub struct WindowedCogrouped<K, A, W>(Cogrouped<K, A>, W);

millbeck_core::debug_by_name!(WindowedCogrouped<K, A, W>);

impl<K: Data, A: Data, W: FixedWindows> WindowedCogrouped<K, A, W> {
    /// The aggregate of each key and window.
    pub fn aggregate(
        self,
        initial: impl Fn() -> A + Send + Sync + 'static,
        store: Materialized<A, Known>,
    ) -> Table<Windowed<K>, A> {
        let (parts, fold) = self.0.merged(initial, never_merged, store);
        WindowedStream::new(parts, &self.1).fold(fold)
    }
}

impl<K: Data, A: Data> WindowedCogrouped<K, A, SessionWindows> {
    /// The aggregate of each key and session. `merge` joins those of two sessions.
    pub fn aggregate(
        self,
        initial: impl Fn() -> A + Send + Sync + 'static,
        merge: impl Fn(&K, A, A) -> Result<A> + Send + Sync + 'static,
        store: Materialized<A, Known>,
    ) -> Table<Windowed<K>, A> {
        let (parts, fold) = self.0.merged(initial, merge, store);
        WindowedStream::new(parts, &self.1).fold(fold)
    }
}
