//! The transfers that a seed stands for, and the audit of what the bank made of them.
//!
//! All keys and values are text, but for `turnover`'s.
//!
//! | Topic | Key | Value |
//! |---|---|---|
//! | `accounts` | Account | Its branch |
//! | `transfers` | Payer | `number payee cents` |
//! | `postings` | Account | `leg cents branch count balance`, the last two running per account |
//! | `turnover` | Account, and a window's start in 8 bytes | The cents moved, in 8 bytes |
//!
//! A transfer's legs are numbered `2 * number` and one more. The payee gets a hundredth less.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

/// The length of `turnover`'s windows.
pub const WINDOW_MS: i64 = 10_000;

/// A key, a value and a timestamp.
pub type Entry = (String, String, i64);

/// All of a run's input.
#[derive(Clone, Copy, Debug)]
pub struct Ledger {
    /// Decides who pays whom how much.
    pub seed: u64,
    /// How many there are.
    pub accounts: u64,
    /// How many there are.
    pub transfers: u64,
    /// The first transfer's time.
    pub start_ms: i64,
    /// Transfers in each second of event time.
    pub rate: u64,
}

impl Ledger {
    fn draw(&self, what: impl Hash, below: u64) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.seed, what).hash(&mut hasher);
        hasher.finish() % below
    }

    fn branch(&self, account: u64) -> i64 {
        self.draw(("branch", account), 1000) as i64
    }

    fn time(&self, transfer: u64) -> i64 {
        self.start_ms + (transfer * 1000 / self.rate) as i64
    }

    /// Its account, and what that gains.
    fn leg(&self, leg: u64) -> (u64, i64) {
        let cents = 1 + self.draw(("cents", leg / 2), 100_000) as i64;
        (
            self.draw(leg, self.accounts),
            if leg.is_multiple_of(2) { -cents } else { cents - cents / 100 },
        )
    }

    /// The records of `accounts`, which are older than any transfer.
    pub fn account_rows(self) -> impl Iterator<Item = Entry> {
        (0..self.accounts)
            .map(move |it| (it.to_string(), self.branch(it).to_string(), self.start_ms - 1))
    }

    /// A record of `transfers`.
    pub fn transfer(&self, number: u64) -> Entry {
        let ((payer, debit), (payee, _)) = (self.leg(2 * number), self.leg(2 * number + 1));
        (payer.to_string(), format!("{number} {payee} {}", -debit), self.time(number))
    }
}

/// What an audit has found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// Legs with no posting.
    pub lost: u64,
    /// Postings of a leg that has had one.
    pub duplicated: u64,
    /// Postings that do not follow from their leg and the posting before, and final sums that are off.
    pub wrong: u64,
}

impl Findings {
    /// Those that break the guarantee. At least once, records may repeat, and sums with them.
    pub fn against(self, exactly_once: bool) -> Self {
        if exactly_once { self } else { Self { lost: self.lost, ..Self::default() } }
    }
}

/// Takes each partition's committed output in its order.
pub struct Audit {
    ledger: Ledger,
    posted: Vec<bool>,
    /// Each account's latest count and balance.
    running: Vec<(i64, i64)>,
    sums: HashMap<Vec<u8>, Vec<u8>>,
    findings: Findings,
}

impl Audit {
    /// With no output seen.
    pub fn of(ledger: Ledger) -> Self {
        let (posted, running) =
            (vec![false; 2 * ledger.transfers as usize], vec![(0, 0); ledger.accounts as usize]);
        Self { ledger, posted, running, sums: HashMap::new(), findings: Findings::default() }
    }

    /// A record of `postings`.
    pub fn posting(&mut self, key: &[u8], value: &[u8]) {
        self.findings.wrong += u64::from(self.is_right(key, value) != Some(true));
    }

    fn is_right(&mut self, key: &[u8], value: &[u8]) -> Option<bool> {
        let mut numbers = str::from_utf8(value).ok()?.split(' ').map(|it| it.parse::<i64>().ok());
        let [leg, cents, branch, count, balance] = [(); 5].map(|()| numbers.next().flatten());
        let leg = u64::try_from(leg?).ok().filter(|&leg| leg < 2 * self.ledger.transfers)?;
        let (account, gain) = self.ledger.leg(leg);
        if str::from_utf8(key).ok()?.parse() != Ok(account) || cents != Some(gain) {
            return Some(false);
        }
        self.findings.duplicated +=
            u64::from(std::mem::replace(&mut self.posted[leg as usize], true));
        let now = (count?, balance?);
        let before = std::mem::replace(&mut self.running[account as usize], now);
        Some(branch? == self.ledger.branch(account) && now == (before.0 + 1, before.1 + gain))
    }

    /// A record of `turnover`.
    pub fn turnover(&mut self, key: &[u8], value: &[u8]) {
        self.sums.insert(key.to_vec(), value.to_vec());
    }

    /// Once all output has been seen.
    pub fn finish(mut self) -> Findings {
        let mut sums = HashMap::<(u64, i64), i64>::new();
        for leg in 0..2 * self.ledger.transfers {
            let ((account, gain), time) = (self.ledger.leg(leg), self.ledger.time(leg / 2));
            *sums.entry((account, time - time % WINDOW_MS)).or_default() += gain.abs();
        }
        for ((account, start), sum) in sums {
            let found =
                self.sums.remove(&[account.to_string().as_bytes(), &start.to_be_bytes()].concat());
            self.findings.wrong += u64::from(found.is_none_or(|it| it != sum.to_be_bytes()));
        }
        let lost = self.posted.iter().filter(|posted| !**posted).count() as u64;
        Findings { lost, wrong: self.findings.wrong + self.sums.len() as u64, ..self.findings }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_mistake_is_counted() {
        let ledger = Ledger { seed: 1, accounts: 1, transfers: 1, start_ms: 10_001, rate: 1 };
        let (debit, credit, branch) = (ledger.leg(0).1, ledger.leg(1).1, ledger.branch(0));
        let audit = |postings: &[(u64, i64, i64)], sum: i64| {
            let mut audit = Audit::of(ledger);
            for &(leg, count, balance) in postings {
                let cents = ledger.leg(leg).1;
                audit.posting(b"0", format!("{leg} {cents} {branch} {count} {balance}").as_bytes());
            }
            audit.turnover(&[&b"0"[..], &10_000_i64.to_be_bytes()].concat(), &sum.to_be_bytes());
            let Findings { lost, duplicated, wrong } = audit.finish();
            [lost, duplicated, wrong]
        };
        let (first, second, sum) = ((0, 1, debit), (1, 2, debit + credit), credit - debit);
        assert_eq!(audit(&[first, second], sum), [0, 0, 0]);
        assert_eq!(audit(&[first], sum), [1, 0, 0]);
        assert_eq!(audit(&[first, second, (1, 3, debit + 2 * credit)], sum), [0, 1, 0]);
        assert_eq!(audit(&[first, (1, 2, credit)], sum), [0, 0, 1]);
        assert_eq!(audit(&[first, second], sum + 1), [0, 0, 1]);
    }
}
