//! Estimates the time that a task spends in each node, without its children's.
//!
//! Reading the clock at every node would cost as much as a cheap node does. So only one step in
//! `SAMPLE_PERIOD` is measured, and counts that many times. After the task has been idle, the period starts
//! at 1 and grows, so that a trickle of records is measured too. Work that forwards many records, such as emptying
//! a record cache, is sampled as well once it has had `EXACT_LAPS` laps.
//!
//! A *step* is one piece of a task's work, usually one record. A *lap* is a measured stretch of time in one
//! node.

use std::time::Instant;

/// A prime, so that it does not fall in step with a pattern in the input.
const SAMPLE_PERIOD: u64 = 127;
const EXACT_LAPS: u64 = 64;
/// After those, one lap in so many is measured. A prime too.
const LAP_PERIOD: u64 = 31;

pub(crate) struct Stopwatch {
    /// The estimated nanoseconds spent in each node, by the node's index.
    nanos: Box<[u64]>,
    /// `Some` while work is being measured.
    lap: Option<Lap>,
    period: u64,
    steps_until_sample: u64,
}

/// The time since the task last went from one node to another.
#[derive(Clone, Copy)]
pub(crate) struct Lap {
    /// `None` until the work has reached a node, and in a lap that is not measured.
    node: Option<usize>,
    since: Instant,
    /// How many times the work counts.
    weight: u64,
    /// How many laps the work has had before.
    number: u64,
}

impl Lap {
    /// How many of its work's laps this one stands for.
    fn laps(self) -> u64 {
        match self.number {
            ..=EXACT_LAPS => 1,
            number if number.is_multiple_of(LAP_PERIOD) => LAP_PERIOD,
            _ => 0,
        }
    }
}

impl Stopwatch {
    pub fn new(nodes: usize) -> Self {
        Self { nanos: vec![0; nodes].into(), lap: None, period: 1, steps_until_sample: 1 }
    }

    pub fn nanos(&self) -> &[u64] {
        &self.nanos
    }

    /// Counts a step, and starts to measure it if its turn has come.
    #[inline]
    pub fn start_if_sampled(&mut self) {
        self.steps_until_sample -= 1;
        if self.steps_until_sample == 0 {
            self.start_counting(self.period);
            self.period = SAMPLE_PERIOD.min(2 * self.period + 1);
            self.steps_until_sample = self.period;
        }
    }

    /// Notes that the task has run out of work.
    pub fn rest(&mut self) {
        (self.period, self.steps_until_sample) = (1, 1);
    }

    /// Starts to measure work that counts once. Returns the lap that this interrupts.
    pub fn start(&mut self) -> Option<Lap> {
        self.start_counting(1)
    }

    #[cold]
    fn start_counting(&mut self, weight: u64) -> Option<Lap> {
        self.next_lap(Some(Lap { node: None, since: Instant::now(), weight, number: 0 }))
    }

    /// Goes back to the lap that `start` interrupted.
    pub fn resume(&mut self, outer: Option<Lap>) {
        self.next_lap(outer);
    }

    /// Charges the time from here on to `node`, if work is being measured.
    #[inline(always)]
    pub fn switch_to(&mut self, node: usize) {
        if let Some(lap) = &self.lap {
            self.switch_measured_work(*lap, node);
        }
    }

    #[cold]
    fn switch_measured_work(&mut self, lap: Lap, node: usize) {
        let mut next = Lap { number: lap.number + 1, ..lap };
        next.node = (next.laps() > 0).then_some(node);
        match lap.node.or(next.node) {
            Some(_) => drop(self.next_lap(Some(next))),
            None => self.lap = Some(next),
        }
    }

    #[inline]
    pub fn stop(&mut self) {
        if self.lap.is_some() {
            self.next_lap(None);
        }
    }

    /// Measures work that cannot be told apart by node, and gives each of `nodes` an equal part.
    pub fn share_among(&mut self, nodes: impl Iterator<Item = usize> + Clone, work: impl FnOnce()) {
        let began = Instant::now();
        work();
        let part = began.elapsed().as_nanos() as u64 / nodes.clone().count().max(1) as u64;
        nodes.for_each(|node| self.nanos[node] += part);
    }

    /// Books and returns the current lap, and starts `next` from now.
    #[cold]
    fn next_lap(&mut self, next: Option<Lap>) -> Option<Lap> {
        let now = Instant::now();
        if let Some(lap @ Lap { node: Some(node), since, weight, .. }) = self.lap {
            self.nanos[node] += (now - since).as_nanos() as u64 * weight * lap.laps();
        }
        std::mem::replace(&mut self.lap, next.map(|lap| Lap { since: now, ..lap }))
    }
}

#[test]
fn a_node_is_charged_for_its_own_laps_by_their_weight() {
    let mut stopwatch = Stopwatch::new(3);
    let work = |stopwatch: &mut Stopwatch, node| {
        stopwatch.switch_to(node);
        stopwatch.lap.iter_mut().for_each(|lap| lap.since -= std::time::Duration::from_secs(1000));
    };
    // So many steps end with a sample.
    let steps = 1 + 3 + 7 + 15 + 31 + 63 + 2 * SAMPLE_PERIOD;
    for _ in 0..steps {
        stopwatch.start_if_sampled();
        work(&mut stopwatch, 0);
        let outer = stopwatch.start();
        work(&mut stopwatch, 2);
        stopwatch.resume(outer);
        stopwatch.stop();
    }
    // The time that the test itself takes is lost in the rounding.
    let laps = stopwatch.nanos().iter().map(|nanos| nanos / 1_000_000_000_000);
    assert_eq!(Vec::from_iter(laps), [steps, 0, steps]);
}

#[test]
fn long_work_is_sampled_and_still_shared_out_right() {
    let mut stopwatch = Stopwatch::new(2);
    let mut measured = 0;
    stopwatch.start();
    for (node, seconds) in [(0, 10), (1, 30)].into_iter().cycle().take(20_000) {
        stopwatch.switch_to(node);
        let lap = stopwatch.lap.as_mut().unwrap();
        lap.since -= std::time::Duration::from_secs(seconds);
        measured += usize::from(lap.node.is_some());
    }
    stopwatch.stop();
    let thousands = stopwatch.nanos().iter().map(|&nanos| (nanos as f64 / 1e12).round());
    assert_eq!((Vec::from_iter(thousands), measured), (vec![100.0, 299.0], 707));
}
