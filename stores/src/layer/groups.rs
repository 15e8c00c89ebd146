//! An index of a layer's rows by the user's key, so that one key's windows are found with no search.
//!
//! A *layer* holds a store's writes in memory, as numbered rows. A window's row has the user's key between a
//! segment number and a time. The rows that share a user's key are a *group*, and are linked in a chain from
//! the newest to the oldest. A long group is also sorted, once it is scanned.

use std::sync::OnceLock;

use foldhash::HashMap;
use hashbrown::HashTable;

use super::order::Order;
use super::rows::Rows;
use super::{Hashed, widened};
use crate::layout::Layout;

const NONE: u32 = u32::MAX;
/// With more rows in a group than this, a binary search beats walking through them all.
const LONGEST_WALK: u32 = 12;

/// The rows whose user keys have one hash. Keys that collide share a chain.
struct Chain {
    hash: u32,
    latest: u32,
    length: u32,
}

/// How to go through a group's rows.
pub(super) enum Group<'a, Walk> {
    /// Their numbers, the latest first.
    Short(Walk),
    Long(&'a Order),
}

pub(super) struct Groups {
    layout: Layout,
    chains: HashTable<Chain>,
    /// For each row, the one before it in its chain.
    earlier: Vec<u32>,
    /// The order of each long group, by its hash. Building it is left to the first scan of that group.
    orders: HashMap<u32, OnceLock<Order>>,
}

impl Groups {
    pub fn new(rows: &Rows, layout: Layout) -> Self {
        let (chains, earlier, orders) = Default::default();
        let mut groups = Self { layout, chains, earlier, orders };
        (0..rows.len() as u32).for_each(|id| groups.push(rows, id));
        groups
    }

    /// The hash of the row's group, if it has one.
    #[inline]
    fn hash_of(&self, rows: &Rows, id: u32) -> Option<u32> {
        self.layout.escaped_user_key(rows.key(id)).map(|key| Hashed::new(key).hash())
    }

    /// Adds the next row.
    #[inline]
    pub fn push(&mut self, rows: &Rows, id: u32) {
        let Some(hash) = self.hash_of(rows, id) else { return self.earlier.push(NONE) };
        let entry = self.chains.entry(widened(hash), |it| it.hash == hash, |it| widened(it.hash));
        let chain = entry.or_insert(Chain { hash, latest: NONE, length: 0 }).into_mut();
        self.earlier.push(std::mem::replace(&mut chain.latest, id));
        chain.length += 1;
        if chain.length > LONGEST_WALK
            && let Some(order) = self.orders.entry(hash).or_default().get_mut()
        {
            order.insert(rows, id);
        }
    }

    /// Removes the last row, which `rows` must still have.
    pub fn pop(&mut self, rows: &Rows, id: u32) {
        self.order_of(rows, id).into_iter().for_each(|order| order.remove(rows, id));
        let (before, hash) = (self.earlier.pop().unwrap_or(NONE), self.hash_of(rows, id));
        let chain = hash.and_then(|hash| self.chains.find_mut(widened(hash), |it| it.hash == hash));
        let Some(chain) = chain else { return };
        (chain.latest, chain.length) = (before, chain.length - 1);
        if chain.length == LONGEST_WALK {
            self.orders.remove(&chain.hash);
        }
    }

    /// The order of the row's group, if that has been built.
    #[inline]
    pub fn order_of(&mut self, rows: &Rows, id: u32) -> Option<&mut Order> {
        let hash = (!self.orders.is_empty()).then(|| self.hash_of(rows, id))??;
        self.orders.get_mut(&hash)?.get_mut()
    }

    #[inline]
    pub fn latest(&self, hash: u32) -> Option<u32> {
        self.chain(hash).map(|it| it.latest).filter(|&it| it != NONE)
    }

    #[inline]
    pub fn before(&self, id: u32) -> Option<u32> {
        Some(self.earlier[id as usize]).filter(|&it| it != NONE)
    }

    #[inline]
    fn chain(&self, hash: u32) -> Option<&Chain> {
        self.chains.find(widened(hash), |it| it.hash == hash)
    }

    /// The group with this hash, unless it has no rows.
    #[inline]
    pub fn get(&self, rows: &Rows, hash: u32) -> Option<Group<'_, impl Iterator<Item = u32>>> {
        let chain = self.chain(hash).filter(|it| it.length > 0)?;
        let walk = std::iter::successors(Some(chain.latest), |&id| self.before(id));
        if chain.length <= LONGEST_WALK {
            return Some(Group::Short(walk));
        }
        // One key's segments follow each other in time, so their numbers need not be compared.
        let sort = || Order::new(rows, walk, self.layout.prefix_length());
        Some(Group::Long(self.orders[&hash].get_or_init(sort)))
    }

    /// The memory that it takes, if every row were in a sorted group.
    #[inline]
    pub fn bytes(&self) -> usize {
        8 * self.earlier.len() + 20 * self.chains.len() + 128 * self.orders.len()
    }
}
