//! Reading a store's rows as the protocol shows them.

use std::collections::BTreeSet;

use anyhow::Result;
use millbeck::{
    KeyValue, ReadOnly, Sessions, StoreKind, TestDriver, Timestamped, Versions, Windows,
};

use crate::case::Text;
use crate::vocabulary::{shown, window_text};

pub type Rows = Vec<(String, String)>;
/// Gives a store's final rows.
pub type Reader = Box<dyn Fn(&mut TestDriver) -> Result<Rows>>;

pub trait Shown: Clone + Send + Sync + 'static {
    fn show(&self) -> String;
}

impl Shown for Text {
    fn show(&self) -> String {
        shown(self).into()
    }
}

impl Shown for i64 {
    fn show(&self) -> String {
        self.to_string()
    }
}

impl<V: Shown> Shown for Timestamped<V> {
    fn show(&self) -> String {
        self.value.show()
    }
}

pub trait Listed: StoreKind {
    /// A versioned store has no scan, so it is asked for `keys`.
    fn unsorted(store: &Self::View<'_>, keys: &BTreeSet<String>) -> Result<Rows>;

    fn rows(store: &Self::View<'_>, keys: &BTreeSet<String>) -> Result<Rows> {
        let mut rows = Self::unsorted(store, keys)?;
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(rows)
    }
}

impl<V: Shown> Listed for KeyValue<Text, V> {
    fn unsorted(store: &Self::View<'_>, _: &BTreeSet<String>) -> Result<Rows> {
        store.iter().map(|row| row.map(|(key, value)| (key.show(), value.show()))).collect()
    }
}

impl<V: Shown> Listed for Windows<Text, V> {
    fn unsorted(store: &Self::View<'_>, _: &BTreeSet<String>) -> Result<Rows> {
        store
            .iter()
            .map(|row| row.map(|(it, value)| (window_text(shown(&it.key), &it), value.show())))
            .collect()
    }
}

impl<V: Shown> Listed for Sessions<Text, V> {
    fn unsorted(store: &Self::View<'_>, _: &BTreeSet<String>) -> Result<Rows> {
        store
            .iter()
            .map(|row| row.map(|(it, value)| (window_text(shown(&it.key), &it), value.show())))
            .collect()
    }
}

impl<V: Shown> Listed for Versions<Text, V> {
    fn unsorted(store: &Self::View<'_>, keys: &BTreeSet<String>) -> Result<Rows> {
        let latest = |key: &String| {
            Ok(store.get(&Some(key.clone()))?.map(|it| (key.clone(), it.value.show())))
        };
        keys.iter().filter_map(|key| latest(key).transpose()).collect()
    }
}

impl<S: Listed> Listed for ReadOnly<S> {
    fn unsorted(store: &Self::View<'_>, keys: &BTreeSet<String>) -> Result<Rows> {
        S::unsorted(store, keys)
    }
}

pub fn reader<S: Listed>(name: &str, keys: BTreeSet<String>) -> Reader {
    let name = name.to_owned();
    Box::new(move |driver| {
        let store = driver.topology().store::<S>(&name)?;
        S::rows(&driver.store(&store), &keys)
    })
}
