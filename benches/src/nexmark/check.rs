//! Compares a side's output with the right answer.
//!
//! An answer is a set of slots. Each has one row that fills it, or several where the query leaves a tie open. An
//! output is right if each of its rows fills a slot of its own, and no required slot stays empty.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Write;

use anyhow::{Context, Result, bail};
use serde_json::Value;

/// A result's fields, by name.
pub type Row = BTreeMap<String, Value>;

/// One way in which a row can be part of a right output.
pub struct Candidate {
    pub slot: i64,
    /// What the row is made from. Each source fills one slot at most.
    pub source: i64,
    /// False if the slot may stay empty.
    pub is_required: bool,
}

pub struct Answer {
    /// Whether only the last value of each key counts, rather than every value.
    is_updating: bool,
    /// By the row's canonical text.
    candidates: HashMap<String, Vec<Candidate>>,
}

impl Answer {
    pub fn new(is_updating: bool) -> Self {
        Self { is_updating, candidates: HashMap::new() }
    }

    pub fn allow(&mut self, row: &Row, candidate: Candidate) {
        let known = self.candidates.entry(canonical(row));
        known.or_insert_with(|| Vec::with_capacity(1)).push(candidate);
    }

    pub fn check(&self) -> Check<'_> {
        Check {
            answer: self,
            latest: HashMap::new(),
            filled_slots: HashSet::new(),
            used_sources: HashSet::new(),
            surplus: 0,
            first_surplus: None,
        }
    }
}

/// The same for every way of writing a row. Numbers are rounded to thousandths.
fn canonical(row: &Row) -> String {
    let mut text = String::with_capacity(256);
    for (name, value) in row {
        let _ = match value {
            Value::Number(number) if number.is_f64() => {
                let rounded = format!("{:.3}", number.as_f64().unwrap_or(f64::NAN));
                write!(text, " {name}={}", rounded.trim_end_matches(".000"))
            }
            _ => write!(text, " {name}={value}"),
        };
    }
    text
}

/// The comparison of one output.
pub struct Check<'a> {
    answer: &'a Answer,
    /// Each key's last value, if the query is updating.
    latest: HashMap<Vec<u8>, Vec<u8>>,
    filled_slots: HashSet<i64>,
    used_sources: HashSet<i64>,
    /// The number of rows that fill no slot.
    surplus: usize,
    first_surplus: Option<String>,
}

impl Check<'_> {
    /// Takes the output's next record, whose value is a JSON object or an array of them.
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        match (self.answer.is_updating, value) {
            (true, Some(value)) => _ = self.latest.insert(key.into(), value.into()),
            (true, None) => _ = self.latest.remove(key),
            (false, Some(value)) => self.place(value)?,
            (false, None) => bail!("wrong: a tombstone among results that are only appended"),
        }
        Ok(())
    }

    /// # Errors
    /// If the output is wrong. The message counts the rows that differ, and shows one of each kind.
    pub fn finish(mut self) -> Result<()> {
        std::mem::take(&mut self.latest).values().try_for_each(|value| self.place(value))?;
        let mut missing = HashMap::new();
        for (row, candidates) in &self.answer.candidates {
            let unfilled = candidates.iter().filter(|it| !self.filled_slots.contains(&it.slot));
            missing.extend(unfilled.filter(|it| it.is_required).map(|it| (it.slot, row)));
        }
        let mut faults = Vec::new();
        if let Some((_, row)) = missing.iter().min() {
            let (count, all) = (missing.len(), missing.len() + self.filled_slots.len());
            faults.push(format!("{count} of {all} rows missing, such as{row}"));
        }
        if let Some(row) = self.first_surplus {
            faults.push(format!("{} rows wrong or doubled, such as{row}", self.surplus));
        }
        if !faults.is_empty() {
            bail!("wrong: {}", faults.join("; "));
        }
        Ok(())
    }

    fn place(&mut self, value: &[u8]) -> Result<()> {
        let rows: serde_json::Result<Vec<Row>> = match value.first() {
            Some(b'[') => serde_json::from_slice(value),
            _ => serde_json::from_slice(value).map(|row| vec![row]),
        };
        for row in rows.context("wrong: a value is neither a row nor a list of rows")? {
            let row = canonical(&row);
            let free = self.answer.candidates.get(&row).into_iter().flatten().filter(|it| {
                !self.filled_slots.contains(&it.slot) && !self.used_sources.contains(&it.source)
            });
            // Two windows can have equal rows, and only one of them be required.
            if let Some(candidate) = free.min_by_key(|it| !it.is_required) {
                self.filled_slots.insert(candidate.slot);
                self.used_sources.insert(candidate.source);
            } else {
                self.surplus += 1;
                self.first_surplus.get_or_insert(row);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: &str = r#"{"id":1,"price":0.908}"#;
    const TWO: &str = r#"{"id":2,"price":908}"#;

    /// Checks records, each a key and a value or "", against an answer of `ONE` and `TWO`.
    fn verdict(is_updating: bool, records: &[(&str, &str)]) -> String {
        let mut answer = Answer::new(is_updating);
        for (row, slot) in [ONE, TWO].into_iter().zip(0..) {
            let candidate = Candidate { slot, source: slot, is_required: true };
            answer.allow(&serde_json::from_str(row).unwrap(), candidate);
        }
        let mut check = answer.check();
        let added = records.iter().try_for_each(|(key, value)| {
            check.add(key.as_bytes(), (!value.is_empty()).then_some(value.as_bytes()))
        });
        added
            .and_then(|()| check.finish())
            .map_or_else(|error| error.to_string(), |()| "right".into())
    }

    #[test]
    fn order_grouping_and_notation_do_not_matter() {
        assert_eq!(verdict(false, &[("", TWO), ("", ONE)]), "right");
        let list = r#"[{"price":0.9080000001,"id":1},{"id":2,"price":9.08E+2}]"#;
        assert_eq!(verdict(false, &[("", list)]), "right");
    }

    #[test]
    fn missing_doubled_and_altered_rows_are_wrong() {
        assert_eq!(
            verdict(false, &[("", ONE)]),
            "wrong: 1 of 2 rows missing, such as id=2 price=908"
        );
        assert_eq!(
            verdict(false, &[("", ONE), ("", TWO), ("", ONE)]),
            "wrong: 1 rows wrong or doubled, such as id=1 price=0.908"
        );
        let altered =
            [r#"{"id":2,"price":908.001}"#, r#"{"id":2,"price":"908"}"#, r#"{"id":2}"#, "2", ""];
        for row in altered {
            assert!(verdict(false, &[("", ONE), ("", row)]).starts_with("wrong"), "{row}");
        }
    }

    #[test]
    fn only_the_last_value_of_a_key_counts_in_an_updating_query() {
        assert_eq!(
            verdict(true, &[("a", TWO), ("a", ONE), ("b", TWO), ("c", ONE), ("c", "")]),
            "right"
        );
        assert!(verdict(true, &[("a", ONE), ("a", TWO)]).contains("missing"));
        assert!(verdict(true, &[("a", ONE), ("b", TWO), ("b", "")]).contains("missing"));
        assert!(verdict(true, &[("a", ONE), ("b", TWO), ("c", TWO)]).contains("doubled"));
    }
}
