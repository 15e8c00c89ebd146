//! The payments of an upgrade run, and the audit of the results that `tests/bank/src/bin/upgraded.rs` made of them.
//!
//! Payments are numbered from 0 and are 10 ms apart. A payment's record has its order as the key, and its number
//! as the value. Of every three payments, the first two share an order. In each second, 25 of the 100 accounts
//! get four payments each, which form one session and two pairs.
//!
//! A result's key names its kind and its group, such as one window of one account. Its value lists the numbers
//! of the group's payments. So every payment belongs in exactly one result of each kind.

use std::collections::{BTreeMap, HashMap, HashSet};

use millbeck_chaos::Findings;

/// The payments in a second of event time.
pub const RATE: u64 = 100;
const WINDOW_MS: u64 = 3000;

/// The one kind whose results are updates, of which only the last counts.
const UPDATED_KIND: &str = "history";

#[derive(Clone, Copy)]
pub struct Payments {
    /// The time of the first payment.
    pub start_ms: u64,
}

impl Payments {
    pub fn time(self, number: u64) -> u64 {
        self.start_ms + number * 1000 / RATE
    }

    pub fn order(number: u64) -> u64 {
        2 * number / 3
    }

    /// The keys of the results that the payment belongs in.
    fn result_keys(self, number: u64) -> [String; 8] {
        let account = number / 100 % 4 * 25 + number % 25;
        let start = self.time(number) / WINDOW_MS * WINDOW_MS;
        let window = format!("{account} {start} {}", start + WINDOW_MS);
        let first = number / 100 * 100 + number % 25;
        let session = format!("{account} {} {}", self.time(first), self.time(first + 75));
        [
            format!("order {}", Self::order(number)),
            format!("{UPDATED_KIND} {account}"),
            format!("window {window}"),
            format!("suppressed-window {window}"),
            format!("session {session}"),
            format!("suppressed-session {session}"),
            format!("pair {}", number / 50 * 50 + number % 25),
            format!("settled {account} {number}"),
        ]
    }

    /// Audits the committed `results`, in their order, and returns the findings for each kind that has any.
    /// Payments before `complete_before` must have all their results. Those before `exact_from` were
    /// processed at least once, and may repeat.
    pub fn audit(
        self,
        results: &[(String, String)],
        exact_from: u64,
        complete_before: u64,
    ) -> BTreeMap<String, Findings> {
        let mut findings = BTreeMap::<String, Findings>::new();
        let last_places: HashMap<_, _> = results.iter().map(|(key, _)| key).zip(0..).collect();
        let (mut seen_keys, mut seen_payments) = (HashSet::new(), HashSet::new());
        for (place, (key, numbers)) in results.iter().enumerate() {
            let is_last = last_places[key] == place;
            if kind(key) == UPDATED_KIND && !is_last {
                continue;
            }
            let (found, is_repeat) =
                (findings.entry(kind(key).into()).or_default(), !seen_keys.insert(key));
            let numbers = Vec::from_iter(numbers.split(' ').map(|it| it.parse::<u64>().ok()));
            // A group that is split over two results is counted like a repeat.
            let is_exact = numbers.iter().all(|&number| number >= Some(exact_from));
            for number in numbers {
                let Some(number) = number.filter(|&it| self.result_keys(it).contains(key)) else {
                    found.wrong += 1;
                    continue;
                };
                let is_doubled = !seen_payments.insert((key.as_str(), number));
                found.duplicated +=
                    u64::from((is_doubled && number >= exact_from) || (is_repeat && is_exact));
            }
        }
        for number in 0..complete_before {
            for key in self.result_keys(number) {
                let is_lost = !seen_payments.contains(&(key.as_str(), number));
                findings.entry(kind(&key).into()).or_default().lost += u64::from(is_lost);
            }
        }
        findings.retain(|_, found| *found != Findings::default());
        findings
    }
}

fn kind(key: &str) -> &str {
    key.split_once(' ').map_or(key, |(kind, _)| kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_mistake_is_counted() {
        let payments = Payments { start_ms: 0 };
        let audit = |windows: &[&str], exact_from| {
            let key = "window 0 0 3000";
            let others = payments.result_keys(0).into_iter().filter(|other| other != key);
            let mut results = Vec::from_iter(others.map(|other| (other, "0".to_owned())));
            results.extend(windows.iter().map(|&numbers| (key.to_owned(), numbers.to_owned())));
            let findings = payments.audit(&results, exact_from, 1).into_values();
            Vec::from_iter(findings.map(|found| [found.lost, found.duplicated, found.wrong]))
        };
        assert!(audit(&["0 25"], 0).is_empty());
        assert_eq!(audit(&["25"], 0), [[1, 0, 0]]);
        assert_eq!(audit(&["0 25 0"], 0), [[0, 1, 0]]);
        assert_eq!(audit(&["0", "25"], 0), [[0, 1, 0]]);
        assert_eq!(audit(&["0 1"], 0), [[0, 0, 1]]);
        assert!(audit(&["0 0", "0 25"], 1).is_empty());
        assert_eq!(audit(&["0 25 25"], 1), [[0, 1, 0]]);
    }
}
