//! The fixed processor behind the `process` step.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use millbeck::{
    Context, Every, KeyValue, Placement, Processor, Record, Sessions, Timestamp, Versions, Windows,
};

use crate::case::Text;
use crate::stores::{Listed, Shown};
use crate::vocabulary::{is_even, shown, window_text};

type Input = Record<Text, Text>;

pub trait Probed: Listed + Sync {
    /// Writes a record that has a key, and tells what the store then says.
    fn apply(store: &mut Self::View<'_>, record: &Input, span: Duration) -> Result<String>;

    /// Is given each row at a tick, after it has been forwarded.
    fn visit(_store: &mut Self::View<'_>, _row: &Input) -> Result<()> {
        Ok(())
    }
}

fn listing(rows: impl Iterator<Item = Result<(String, Text)>>) -> Result<String> {
    let rows = rows.map(|row| row.map(|(key, value)| format!("{key}={}", shown(&value))));
    Ok(rows.collect::<Result<Vec<_>>>()?.join(";"))
}

fn back(record: &Input, span: Duration) -> Timestamp {
    (record.timestamp - span).max(Timestamp::EPOCH)
}

impl Probed for KeyValue<Text, Text> {
    fn apply(store: &mut Self::View<'_>, record: &Input, _: Duration) -> Result<String> {
        store.put(&record.key, &record.value)?;
        listing(
            store
                .range(record.key.clone()..=Some("b".into()))
                .map(|row| row.map(|(key, value)| (key.show(), value))),
        )
    }

    fn visit(store: &mut Self::View<'_>, row: &Input) -> Result<()> {
        if is_even(&row.value) { store.delete(&row.key) } else { Ok(()) }
    }
}

impl Probed for Windows<Text, Text> {
    fn apply(store: &mut Self::View<'_>, record: &Input, span: Duration) -> Result<String> {
        let (time, size) = (record.timestamp.as_millis(), span.as_millis() as i64);
        store.put(&record.key, Timestamp::from_millis(time - time % size), &record.value)?;
        let near = store.fetch_range(&record.key, back(record, span)..=record.timestamp + span);
        listing(near.map(|row| row.map(|(start, value)| (start.to_string(), value))))
    }
}

impl Probed for Sessions<Text, Text> {
    fn apply(store: &mut Self::View<'_>, record: &Input, span: Duration) -> Result<String> {
        let (key, time) = (&record.key, record.timestamp);
        let found =
            store.find(key, back(record, span)..=time + span).collect::<Result<Vec<_>>>()?;
        let (mut start, mut end) = (time, time);
        for (session, _) in &found {
            store.delete(key, session.start, session.end)?;
            (start, end) = (start.min(session.start), end.max(session.end));
        }
        if record.value.is_some() {
            store.put(key, start, end, &record.value)?;
        }
        listing(
            found
                .into_iter()
                .map(|(session, value)| Ok((window_text(shown(key), &session), value))),
        )
    }
}

impl Probed for Versions<Text, Text> {
    fn apply(store: &mut Self::View<'_>, record: &Input, span: Duration) -> Result<String> {
        let outcome = match store.put(&record.key, record.timestamp, &record.value)? {
            Placement::Latest => "latest".into(),
            Placement::Until(next) => next.to_string(),
            _ => "rejected".into(),
        };
        let earlier = store.get_as_of(&record.key, back(record, span))?;
        let earlier = earlier.map(|version| Ok((version.valid_from.to_string(), version.value)));
        Ok(format!("{outcome};{}", listing(earlier.into_iter())?))
    }
}

#[derive(Clone)]
pub struct Probe<S> {
    pub store: S,
    pub every: Duration,
    pub span: Duration,
    pub keys: BTreeSet<String>,
    /// Whether a tick's key has its task's partition.
    pub per_task: bool,
}

impl<S: Probed> Processor for Probe<S> {
    type In = Input;
    type Out = Input;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        let tick = |this: &mut Self, ctx: &mut Context<'_, Self>, now| {
            let task = if this.per_task { ctx.task().partition.to_string() } else { String::new() };
            ctx.forward(Record::new(Some(format!("tick{task}")), None, now))?;
            let rows = S::rows(&ctx.store(this.store), &this.keys)?;
            for (key, value) in rows {
                let row = Record::new(Some(key), Some(value), now);
                ctx.forward(row.clone())?;
                S::visit(&mut ctx.store(this.store), &row)?;
            }
            Ok(())
        };
        ctx.schedule(Every::stream_time(self.every), tick).map(drop)
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, record: Input) -> Result<()> {
        let answer = match record.key {
            Some(_) => S::apply(&mut ctx.store(self.store), &record, self.span)?,
            None => ctx.stream_time().unwrap_or_default().to_string(),
        };
        ctx.forward(record.with_value(Some(answer)))
    }
}
