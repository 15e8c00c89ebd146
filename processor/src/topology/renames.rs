//! Other names for stores and repartition topics than those that they are added under.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct Renames {
    new_names: BTreeMap<String, String>,
    /// Every name that has been asked about.
    seen: BTreeSet<String>,
}

impl Renames {
    pub fn add(&mut self, from: &str, to: &str) -> Result<(), String> {
        if self.seen.contains(from) {
            return Err(format!(
                "{from:?} is renamed after it was registered: name it {to:?} there"
            ));
        }
        match self.new_names.insert(from.into(), to.into()) {
            Some(earlier) => Err(format!("{from:?} is renamed twice, to {earlier:?} and {to:?}")),
            None => Ok(()),
        }
    }

    pub fn apply(&mut self, name: &str) -> String {
        self.seen.insert(name.into());
        self.new_names.get(name).map_or(name, String::as_str).into()
    }

    /// A misspelt one would leave the store that was meant empty.
    pub fn unused(&self) -> impl Iterator<Item = String> {
        self.new_names.keys().filter(|from| !self.seen.contains(*from)).map(|from| {
            format!(
                "there is no store or repartition topic {from:?} to rename, only {:?}",
                self.seen
            )
        })
    }
}
