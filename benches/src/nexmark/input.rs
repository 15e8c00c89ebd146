//! The events that every run is given, as JSON.

use std::time::Duration;

use anyhow::Result;
use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use nexmark::event::Event;

use crate::data::START;

/// Enough for a person, an auction and a bid to reach every task.
const TAIL_EVENTS: u64 = 500;
/// Events a second. A tail spans many windows, so that it also reaches every task where the key is the window.
const TAIL_RATE: u64 = 2;

pub struct Record {
    pub timestamp: i64,
    pub json: Box<[u8]>,
}

/// A stretch of events, and two short ones that are each dated much later.
///
/// The first tail closes the body's windows. The second closes those of the first, whose results close the body's
/// windows in a query's second stage.
pub struct Round {
    pub body: Vec<Record>,
    pub tails: [Vec<Record>; 2],
}

impl Round {
    pub fn events(&self) -> usize {
        self.body.len() + self.tails.iter().map(Vec::len).sum::<usize>()
    }
}

pub struct Input {
    pub warm_up: Round,
    pub measured: Round,
    /// With this grace no record of a body or a tail is late, however far its partitions drift apart.
    pub grace: Duration,
}

impl Input {
    /// Makes `events` events and the tails, `rate` to a second of event time, and shows each one to `visit`.
    pub fn generate(
        events: u64,
        rate: u64,
        mut visit: impl FnMut(&Event) -> Result<()>,
    ) -> Result<Self> {
        let warm_up = events * 2 / 5;
        let measured = events - warm_up;
        let longest_seconds = (measured / rate).max(TAIL_EVENTS / TAIL_RATE);
        // A window can end 10 s after the last event in it.
        let grace = Duration::from_secs(longest_seconds + 20);
        let gap = grace + Duration::from_secs(60);
        let (mut offset, mut start) = (0, START as u64);
        let mut stretch = |events: u64, rate: u64| -> Result<Vec<Record>> {
            // The generator dates an event by its offset, as if all before it had come at this rate.
            let base_time = start - offset * 1000 / rate;
            let (first_rate, next_rate) = (rate as usize, rate as usize);
            let config = NexmarkConfig { base_time, first_rate, next_rate, ..Default::default() };
            let generator = EventGenerator::new(config).with_offset(offset);
            offset += events;
            start += events * 1000 / rate + gap.as_millis() as u64;
            let encoded = generator.take(events as usize).map(|event| {
                visit(&event)?;
                let json = serde_json::to_vec(&event)?.into();
                Ok(Record { timestamp: event.timestamp() as i64, json })
            });
            encoded.collect()
        };
        let mut round = |events| -> Result<Round> {
            let body = stretch(events, rate)?;
            Ok(Round {
                body,
                tails: [stretch(TAIL_EVENTS, TAIL_RATE)?, stretch(TAIL_EVENTS, TAIL_RATE)?],
            })
        };
        Ok(Self { warm_up: round(warm_up)?, measured: round(measured)?, grace })
    }

    /// When the last two tails begin. Nothing follows them, so their own windows may stay open.
    pub fn last_tails_time(&self) -> i64 {
        self.measured.tails[0][0].timestamp
    }
}
