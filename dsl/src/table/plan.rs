//! Which tables get a store, and which say what a row was before. Both are decided by what is downstream.

use std::any::Any;
use std::collections::BTreeSet;

use crate::graph::Op;
use crate::materialized::StoreOptions;

/// What a table's rows can be found from, if it has no store.
#[derive(Clone)]
pub(crate) enum Derivation {
    /// Nothing. If they are needed, it gets a store with this name.
    Origin(String),
    /// The same key's row in this table.
    Rowwise(usize),
    /// The same key's rows in these two.
    Join(usize, usize),
    /// It has a store of its own kind.
    Aggregate,
}

pub(crate) struct TablePlan {
    pub derivation: Derivation,
    pub store: Option<StoreOptions>,
    /// An `AnySerde` of its values.
    pub value_serde: Option<Box<dyn Any>>,
    pub sends_old: bool,
    /// Whether it leaves out an update from no row to no row, when it knows the old one.
    pub drops_empty: bool,
    pub in_arrival_order: bool,
    pub uncached: bool,
    /// A join whose sides [`overlap`]. Only a store of its own can tell its old rows.
    pub overlapping: bool,
    /// The topic that it is read from, and the same if its store is restored from that.
    pub source_topic: Option<String>,
    pub restored_from: Option<String>,
}

impl TablePlan {
    pub fn new(derivation: Derivation) -> Self {
        Self {
            derivation,
            store: None,
            value_serde: None,
            sends_old: false,
            drops_empty: false,
            in_arrival_order: false,
            uncached: false,
            overlapping: false,
            source_topic: None,
            restored_from: None,
        }
    }

    pub fn origin(store_name: String) -> Self {
        Self::new(Derivation::Origin(store_name))
    }

    pub fn aggregate(store: StoreOptions) -> Self {
        Self { store: Some(store), ..Self::new(Derivation::Aggregate) }
    }

    fn parents(&self) -> Vec<usize> {
        match self.derivation {
            Derivation::Rowwise(parent) => vec![parent],
            Derivation::Join(left, right) => vec![left, right],
            Derivation::Origin(_) | Derivation::Aggregate => Vec::new(),
        }
    }
}

/// `None` for a table of another builder, which is a mistake that has been noted.
fn plan(ops: &mut [Op], table: usize) -> Option<&mut TablePlan> {
    ops.get_mut(table)?.table.as_mut()
}

/// Makes sure that a table's rows can be looked up.
pub(crate) fn want_rows(ops: &mut [Op], table: usize) {
    let Some(plan) = plan(ops, table).filter(|plan| plan.store.is_none()) else { return };
    if let Derivation::Origin(name) = &plan.derivation {
        plan.store = Some(StoreOptions::named(name.clone()));
    }
    plan.parents()
        .into_iter()
        .filter(|&parent| parent < table)
        .for_each(|parent| want_rows(ops, parent));
}

/// Has a table's updates carry the old row, and tells whether they will. Only `force` adds a store for that.
pub(crate) fn want_old(ops: &mut [Op], table: usize, force: bool) -> bool {
    let Some(own) = plan(ops, table) else { return false };
    let sends = match (own.derivation.clone(), own.sends_old, own.store.is_some()) {
        (_, true, _) => true,
        (.., stored) if own.overlapping => stored || force,
        (Derivation::Join(left, right), ..) if left.max(right) < table => {
            want_old(ops, left, true) & want_old(ops, right, true)
        }
        (_, _, true) => true,
        (Derivation::Rowwise(parent), ..) if parent < table => want_old(ops, parent, force),
        _ if force => {
            want_rows(ops, table);
            true
        }
        _ => false,
    };
    plan(ops, table).into_iter().for_each(|own| own.sends_old = sends);
    sends
}

/// A join of tables reads one side's rows as it handles the other's updates. If a cache held those
/// back, it would miss the deletion of a row that it has joined. So what it reads has no cache.
pub(crate) fn uncache_under_joins(ops: &mut [Op]) {
    for table in (0..ops.len()).rev() {
        let derived = plan(ops, table).filter(|plan| plan.uncached && plan.store.is_none());
        for parent in derived.map(|plan| plan.parents()).unwrap_or_default() {
            plan(ops, parent).into_iter().for_each(|parent| parent.uncached = true);
        }
    }
}

/// Whether one update can change both tables.
pub(crate) fn overlap(ops: &mut [Op], left: usize, right: usize) -> bool {
    let [left, right] = [left, right].map(|table| {
        let (mut found, mut rest) = (BTreeSet::new(), vec![table]);
        while let Some(table) = rest.pop() {
            if found.insert(table) {
                rest.extend(plan(ops, table).iter().flat_map(|plan| plan.parents()));
            }
        }
        found
    });
    !left.is_disjoint(&right)
}

/// The tables' plans, once they are settled.
#[derive(Clone, Copy)]
pub(crate) struct Tables<'a>(pub &'a [Op]);

impl<'a> Tables<'a> {
    pub fn plan(self, table: usize) -> &'a TablePlan {
        self.0[table].table.as_ref().expect("a `Table` is made with its plan")
    }

    /// Whether an update that is not its key's latest is to be passed over downstream.
    pub fn is_versioned(self, table: usize) -> bool {
        let plan = self.plan(table);
        match (&plan.store, &plan.derivation) {
            _ if plan.in_arrival_order => false,
            (Some(store), _) => store.history.is_some(),
            (None, &Derivation::Rowwise(parent)) => self.is_versioned(parent),
            (None, _) => false,
        }
    }

    pub fn store(self, table: usize) -> Option<StoreOptions> {
        let plan = self.plan(table);
        let mut store = plan.store.clone()?;
        store.cached &= !plan.uncached;
        Some(store)
    }
}
