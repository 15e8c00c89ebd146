use anyhow::Result;
use millbeck::Windowed;
use millbeck::dsl::{Buffer, Data, Table};

use super::streams::{is_left, texts};
use super::{Node, Plan, Rows, TEXT, materialized};
use crate::case::{Step, Text, unknown};
use crate::vocabulary::{added, joined, mapper, predicate, shown, subtracted, window_text, zero};

pub(super) fn decimal<K: Data>(counts: Table<K, i64>) -> Table<K, Text> {
    counts.map_values(|_, count| Ok(Some(count.to_string()))).with_value_serde(TEXT)
}

fn time_limited<K: Data>(step: Step<'_>, table: &Table<K, Text>) -> Result<Table<K, Text>> {
    let bounded = |buffer: Buffer, records| buffer.max_records(records).emit_early_when_full();
    let buffer =
        step.0["maxRecords"].as_u64().into_iter().fold(Buffer::named(step.text("id")?), bounded);
    Ok(table.suppress_for(step.millis("limit")?, buffer))
}

pub(super) fn on_windowed(step: Step<'_>, table: &Table<Windowed<Text>, Text>) -> Result<Node> {
    Ok(match step.text("op")? {
        "toStream" => {
            let shown = |window: Windowed<Text>, value: Option<Text>| {
                Ok((Some(window_text(shown(&window.key), &window)), value.flatten()))
            };
            Node::Stream(texts(table.to_stream().map(shown)))
        }
        "suppress" if step.has("limit") => Node::Windowed(time_limited(step, table)?),
        "suppress" => Node::Windowed(table.suppress_until_window_closes(step.text("id")?)),
        other => return unknown("op on a windowed table", other),
    })
}

impl Plan<'_> {
    pub(super) fn on_table(&mut self, step: Step<'_>, input: &Rows) -> Result<Node> {
        let (key, value) = (|| mapper(step.text("key")?), || mapper(step.text("value")?));
        let table = match step.text("op")? {
            "toStream" => {
                return Ok(Node::Stream(texts(
                    input.to_stream().map_values(|_, it| Ok(it.flatten())),
                )));
            }
            "mapValues" => {
                let value = value()?;
                input
                    .filter_map_values(move |k, v| Ok(value(k, &v).map(Some)))
                    .with_value_serde(TEXT)
            }
            "filter" => input.filter(predicate(step.text("test")?)?),
            "filterNot" => input.filter_not(predicate(step.text("test")?)?),
            "count" | "reduce" | "aggregate" => return self.regroup(step, input),
            "suppress" => return time_limited(step, input).map(Node::Table),
            "joinTables" => {
                let other = self.table(step, 1)?;
                let table = match step.text("type")? {
                    "inner" => input.join(&other, |_, left, right| joined(Some(left), Some(right))),
                    "left" => input.left_join(&other, |_, left, right| joined(Some(left), right)),
                    "outer" => input.outer_join(&other, |_, left, right| joined(left, right)),
                    other => return unknown("join type", other),
                };
                // Given a `Materialized`, Java stores this join whether that has a name or not.
                return self.stored(step, table.with_value_serde(TEXT));
            }
            "joinForeignKey" => {
                let (other, id, key) = (self.table(step, 1)?, step.text("id")?, key()?);
                let key = move |k: &Text, v: &Text| Ok(Some(key(k, v)));
                let table = if is_left(step)? {
                    input.left_join_on_foreign_key(&other, id, key, |_, left, right| {
                        joined(Some(left), right)
                    })
                } else {
                    input.join_on_foreign_key(&other, id, key, |_, left, right| {
                        joined(Some(left), Some(right))
                    })
                };
                table.with_value_serde(TEXT)
            }
            other => return unknown("op on a table", other),
        };
        self.stored_if_named(step, table)
    }

    fn regroup(&mut self, step: Step<'_>, input: &Rows) -> Result<Node> {
        let (key, value, resets) =
            (mapper(step.text("key")?)?, mapper(step.text("value")?)?, step.has("reset"));
        let groups = input.group_by(move |k, v| Ok((key(k, &v), value(k, &v))), TEXT, TEXT);
        if step.text("op")? == "count" {
            self.report_table::<i64>(step);
            return Ok(Node::Table(decimal(groups.count(materialized(step)?))));
        }
        self.report_table::<Text>(step);
        Ok(Node::Table(if step.text("op")? == "reduce" {
            groups.reduce(
                move |sum, v| added(resets, &sum, &v),
                |sum, v| subtracted(&sum, &v),
                materialized(step)?,
            )
        } else {
            let store = materialized(step)?.value_serde(TEXT);
            groups.aggregate(
                zero,
                move |_, v, sum| added(resets, &sum, v),
                |_, v, sum| subtracted(&sum, v),
                store,
            )
        }))
    }
}
