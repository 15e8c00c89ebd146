//! The operators whose closures can `.await`.

use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::Result;
use millbeck_core::Record;
use millbeck_processor::{AsyncContext, AsyncProcessor, Calls};

use crate::data::{Data, MaybeSerde, Unknown};
use crate::graph::{Handle, Role};
use crate::stream::Stream;

/// Calls `call` for each record, and forwards what `spread` makes of the record and its result.
struct Caller<K, V, Call, Spread>(Arc<(Call, Spread)>, PhantomData<fn(K, V)>);

impl<K, V, L, W, T, F, I, Call, Spread> AsyncProcessor for Caller<K, V, Call, Spread>
where
    K: Data + Hash,
    V: Data,
    L: Data,
    W: Data,
    Call: Fn(K, V) -> F + Send + Sync + 'static,
    F: Future<Output = Result<T>> + Send,
    Spread: Fn(K, V, T) -> I + Send + Sync + 'static,
    I: IntoIterator<Item = (L, W)>,
    T: Send,
{
    type In = Record<K, V>;
    type Out = Record<L, W>;

    async fn process(&self, ctx: &AsyncContext<Self>, record: Record<K, V>) -> Result<()> {
        let ((call, spread), Record { key, value, timestamp, headers, .. }) = (&*self.0, record);
        let result = ctx.retry(|| call(key.clone(), value.clone())).await?;
        spread(key, value, result).into_iter().try_for_each(|(key, value)| {
            ctx.forward(Record::new(key, value, timestamp).with_headers(headers.clone()))
        })
    }
}

/// Each of these keeps many calls of its closure in flight, as `calls` says, and retries one that
/// fails if `calls` has retries. After a failure a record's call can be made again.
impl<K: Data + Hash, V: Data, KS, VS> Stream<K, V, KS, VS> {
    fn then_call<L: Data, W: Data, T: Send, F, I>(
        &self,
        name: &str,
        calls: Calls,
        call: impl Fn(K, V) -> F + Send + Sync + 'static,
        spread: impl Fn(K, V, T) -> I + Send + Sync + 'static,
    ) -> Handle
    where
        F: Future<Output = Result<T>> + Send,
        I: IntoIterator<Item = (L, W)>,
    {
        let closures = Arc::new((call, spread));
        self.handle.then(name, Role::Stateless, move |cx| {
            let input = cx.input(0);
            let output = cx
                .processor("", input)
                .build_async(calls, move || Caller(closures.clone(), PhantomData));
            cx.output(output);
        })
    }

    /// As [`filter`](Self::filter).
    pub fn filter_async<F>(
        &self,
        calls: Calls,
        test: impl Fn(K, V) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<bool>> + Send,
    {
        self.at(self.then_call("filter-async", calls, test, |key, value, keep| {
            keep.then_some((key, value))
        }))
    }

    /// As [`for_each`](Self::for_each).
    pub fn for_each_async<F>(&self, calls: Calls, take: impl Fn(K, V) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<()>> + Send,
    {
        self.then_call("for-each-async", calls, take, |_, _, ()| None::<((), ())>);
    }

    /// As [`map_values`](Self::map_values).
    pub fn map_values_async<W: Data, F>(
        &self,
        calls: Calls,
        map: impl Fn(K, V) -> F + Send + Sync + 'static,
    ) -> Stream<K, W, KS, Unknown>
    where
        F: Future<Output = Result<W>> + Send,
    {
        self.with_values(
            self.then_call("map-values-async", calls, map, |key, _, value| Some((key, value))),
        )
    }

    /// As [`map`](Self::map).
    pub fn map_async<L: Data, W: Data, F>(
        &self,
        calls: Calls,
        map: impl Fn(K, V) -> F + Send + Sync + 'static,
    ) -> Stream<L, W, Unknown, Unknown>
    where
        F: Future<Output = Result<(L, W)>> + Send,
    {
        let handle = self.then_call("map-async", calls, map, |_, _, pair| Some(pair));
        Stream::new(handle, MaybeSerde::NONE, MaybeSerde::NONE, true)
    }

    /// As [`flat_map`](Self::flat_map).
    pub fn flat_map_async<L: Data, W: Data, I, F>(
        &self,
        calls: Calls,
        map: impl Fn(K, V) -> F + Send + Sync + 'static,
    ) -> Stream<L, W, Unknown, Unknown>
    where
        I: IntoIterator<Item = (L, W)> + Send,
        F: Future<Output = Result<I>> + Send,
    {
        let handle = self.then_call("flat-map-async", calls, map, |_, _, pairs| pairs);
        Stream::new(handle, MaybeSerde::NONE, MaybeSerde::NONE, true)
    }
}
