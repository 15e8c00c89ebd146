use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut};
use millbeck_core::Serde;

use super::{put_sized, take_sized};
use crate::data::{AnySerde, Data, encoded};

/// Java's flag for a list in which each item has its own length.
const SIZED_ITEMS: u8 = 1;

/// A value from one of a join's inputs.
#[derive(Clone)]
pub(crate) enum Side<L, R> {
    Left(L),
    Right(R),
}

impl<L, R> Side<L, R> {
    pub fn is_left(&self) -> bool {
        matches!(self, Self::Left(_))
    }
}

/// The values of one side, key and time that have found no match yet.
pub(crate) struct UnmatchedSerde<L, R>(pub AnySerde<L>, pub AnySerde<R>);

impl<L: Data, R: Data> Serde for UnmatchedSerde<L, R> {
    type Item = Vec<Side<L, R>>;

    fn serialize(&self, values: &Self::Item, out: &mut Vec<u8>) -> Result<()> {
        out.put_u8(SIZED_ITEMS);
        out.put_i32(values.len() as i32);
        for value in values {
            let bytes = match value {
                Side::Left(left) => encoded(&self.0, left)?,
                Side::Right(right) => encoded(&self.1, right)?,
            };
            put_sized(out, Some(&[&[u8::from(value.is_left())], &bytes[..]].concat()));
        }
        Ok(())
    }

    fn deserialize(&self, mut rest: &[u8]) -> Result<Self::Item> {
        ensure!(rest.try_get_u8()? == SIZED_ITEMS, "a list is in an unknown format");
        let count = rest.try_get_i32()?;
        let next = |_| {
            let item = take_sized(&mut rest)?.and_then(<[u8]>::split_first);
            match item.context("a join's value has no side")? {
                (0, right) => self.1.deserialize(right).map(Side::Right),
                (_, left) => self.0.deserialize(left).map(Side::Left),
            }
        };
        (0..count).map(next).collect()
    }
}
