//! The arithmetic of windows: which ones hold a record, when they close, and how long they must be retained.
//!
//! A window's *place* orders it among those that close: its start, or for a session its end.
//!
//! - `closed_to` is stream time minus the windows' `delay`.
//! - A *pane* is a part of a hopping window that overlapping windows share (see `panes`).
//! - `Millis` is a number of milliseconds. `time` converts a `Timestamp` to it, and `at` converts back.
//!   `span` converts a `Duration` to it, and `duration` converts back.

use std::sync::Arc;

use anyhow::Result;
use millbeck_processor::store::WindowGrid;

use super::custom::{WindowRule, end_of, grid_of, windows_at};
use crate::data::{Millis, at, duration, span, time};

/// Earlier than any timestamp.
const BEFORE_ALL: Millis = i64::MIN as Millis - 1;

/// Windows of one size that start at regular times. A tumbling window advances by its size.
#[derive(Clone, Copy, Debug)]
pub struct Hops {
    pub size: Millis,
    pub advance: Millis,
    /// The first start that is not before the epoch.
    pub offset: Millis,
}

impl Hops {
    /// The latest time that is a whole number of `step`s from the offset, and not after `moment`.
    #[inline]
    pub fn round_down(self, moment: Millis, step: Millis) -> Millis {
        let since = moment - self.offset;
        // Dividing 128 bits takes a call.
        let excess = match (i64::try_from(since), i64::try_from(step)) {
            (Ok(since), Ok(step)) => since.rem_euclid(step).into(),
            _ => since.rem_euclid(step),
        };
        moment - excess
    }

    /// The start of the earliest window that holds `moment`. As in Java, windows with no offset never start
    /// before the epoch.
    #[inline]
    pub fn first_start(self, moment: Millis) -> Millis {
        let start = self.round_down(moment - self.size, self.advance) + self.advance;
        if self.offset == 0 { start.max(0) } else { start }
    }

    /// The start and the end of each window that holds `moment`, earliest first.
    #[inline]
    pub fn holding(self, moment: Millis) -> impl Iterator<Item = (Millis, Millis)> {
        let starts = std::iter::successors(Some(self.first_start(moment)), move |start| {
            Some(start + self.advance)
        });
        starts
            .take_while(move |&start| start <= moment)
            .map(move |start| (start, start + self.size))
    }

    /// The length of a pane: the greatest common divisor of the size and the advance.
    pub fn pane(self) -> Millis {
        let (mut longer, mut shorter) = (self.size, self.advance);
        while shorter > 0 {
            (longer, shorter) = (shorter, longer % shorter);
        }
        longer
    }
}

/// A kind of window with its sizes.
#[derive(Clone, Debug)]
pub enum Shape {
    Hopping(Hops),
    /// Hopping windows whose store holds their panes.
    Paned(Hops),
    Custom(Arc<dyn WindowRule>),
    Sliding {
        difference: Millis,
    },
    Session {
        gap: Millis,
    },
    /// Windows that cannot be made, with the reason as words to follow an aggregate's name.
    #[cfg_attr(
        not(feature = "calendar"),
        allow(dead_code, reason = "only a time zone can be unknown")
    )]
    Invalid(String),
}

/// An aggregate's windows, of any kind, with their grace period.
#[derive(Clone, Debug)]
pub struct Windowing {
    pub(super) shape: Shape,
    pub(super) grace: Millis,
}

impl Windowing {
    /// How far stream time must be past a window's end for it to close.
    #[inline]
    pub(super) fn delay(&self) -> Millis {
        self.grace + if let Shape::Session { gap } = self.shape { gap } else { 0 }
    }

    /// The length of the longest window, or 0 for sessions.
    pub(super) fn size(&self) -> Millis {
        match &self.shape {
            Shape::Hopping(hops) | Shape::Paned(hops) => hops.size,
            Shape::Custom(rule) => span(rule.longest()),
            Shape::Sliding { difference } => *difference,
            Shape::Session { .. } | Shape::Invalid(_) => 0,
        }
    }

    /// No window has an earlier place.
    pub(super) fn first_place(&self) -> Millis {
        match self.shape {
            Shape::Hopping(Hops { offset: 1.., .. })
            | Shape::Paned(Hops { offset: 1.., .. })
            | Shape::Custom(_) => BEFORE_ALL + 1,
            _ => 0,
        }
    }

    /// The place up to which windows are closed when stream time is `closed_to` plus the
    /// [`delay`](Self::delay).
    #[inline]
    pub(super) fn last_closed(&self, closed_to: Millis) -> Result<Millis> {
        Ok(match &self.shape {
            Shape::Hopping(hops) | Shape::Paned(hops) => {
                hops.round_down(closed_to - hops.size, hops.advance)
            }
            // No record is before the epoch, so the rule need not know such times.
            Shape::Custom(_) if closed_to <= 0 => BEFORE_ALL,
            Shape::Custom(rule) => windows_at(&**rule, at(closed_to))?
                .first()
                .map_or(closed_to, |open| time(open.start) - 1),
            Shape::Sliding { difference } => closed_to - difference - 1,
            Shape::Session { .. } | Shape::Invalid(_) => closed_to - 1,
        })
    }

    /// The earliest `closed_to` for which the window at `place` is closed.
    pub(super) fn closing_time(&self, place: Millis) -> Millis {
        match &self.shape {
            Shape::Custom(rule) => time(end_of(&**rule, at(place))),
            Shape::Hopping(_) | Shape::Paned(_) => place + self.size(),
            _ => place + self.size() + 1,
        }
    }

    /// The shortest retention that keeps every open window in the store, and a description of that sum for
    /// error messages.
    pub(super) fn retention(&self) -> (Millis, &'static str) {
        match self.shape {
            // A new window takes its initial aggregate from an earlier one, which must still be stored.
            Shape::Sliding { difference } => (
                (2 * difference).max(1) + self.grace,
                "twice its windows' difference plus their grace",
            ),
            Shape::Session { gap } => (gap + self.grace, "its sessions' gap plus their grace"),
            _ => (self.size() + self.grace, "its windows' size plus their grace"),
        }
    }

    /// What the store has to know of its rows, if they are not windows of one size from the epoch on.
    pub(super) fn grid(&self) -> Option<WindowGrid> {
        let (hops, length) = match &self.shape {
            Shape::Custom(rule) => return Some(grid_of(rule.clone())),
            Shape::Hopping(hops) if hops.offset > 0 => (hops, hops.size),
            Shape::Paned(hops) => (hops, hops.pane()),
            _ => return None,
        };
        let label = format!("{length} ms from {} ms", hops.offset);
        Some(WindowGrid { end_of: Arc::new(move |start| start + duration(length)), label })
    }

    /// What is wrong with these windows, if anything, as words to follow the aggregate's name in `build`'s
    /// error.
    pub(super) fn mistake(&self) -> Option<&str> {
        match &self.shape {
            Shape::Hopping(hops) | Shape::Paned(hops)
                if !(1..=hops.size).contains(&hops.advance) =>
            {
                Some("needs windows that advance by at least 1 ms, and by no more than their size")
            }
            Shape::Custom(_) if self.size() == 0 => Some("needs windows of at least 1 ms"),
            Shape::Session { gap: 0 } => Some("needs a gap of at least 1 ms"),
            Shape::Invalid(reason) => Some(reason),
            _ => None,
        }
    }
}
