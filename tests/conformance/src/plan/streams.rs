use anyhow::{Result, bail};
use millbeck::StoreBuilder;
use millbeck::dsl::{JoinWindows, Joined, Stream};

use super::{Node, Plan, TEXT, Texts};
use crate::case::{Step, Text, unknown};
use crate::probe::{Probe, Probed};
use crate::vocabulary::{joined, mapper, parts, predicate};

pub(super) fn texts<KS, VS>(stream: Stream<Text, Text, KS, VS>) -> Texts {
    stream.with_key_serde(TEXT).with_value_serde(TEXT)
}

pub(super) fn is_left(step: Step<'_>) -> Result<bool> {
    match step.text("type")? {
        "inner" => Ok(false),
        "left" => Ok(true),
        other => unknown("join type", other),
    }
}

impl Plan<'_> {
    pub(super) fn on_stream(&mut self, step: Step<'_>) -> Result<Option<Node>> {
        let (input, id) = (self.stream(step, 0)?, step.text("id")?);
        let (key, value) = (|| mapper(step.text("key")?), || mapper(step.text("value")?));
        Ok(Some(Node::Stream(match step.text("op")? {
            "to" => {
                self.sinks.push(step.text("topic")?.into());
                input.to(format!("{}{}", self.prefix, step.text("topic")?));
                return Ok(None);
            }
            "map" => {
                let (key, value) = (key()?, value()?);
                texts(input.map(move |k, v| Ok((key(&k, &v), value(&k, &v)))))
            }
            "mapValues" => {
                value().map(|value| texts(input.map_values(move |k, v| Ok(value(k, &v)))))?
            }
            "selectKey" => key().map(|key| texts(input.select_key(move |k, v| Ok(key(&k, v)))))?,
            "filter" => input.filter(predicate(step.text("test")?)?),
            "filterNot" => input.filter_not(predicate(step.text("test")?)?),
            "flatMap" => texts(
                input.flat_map(|_, v| Ok(parts(&v).into_iter().map(move |part| (part, v.clone())))),
            ),
            "flatMapValues" => texts(input.flat_map_values(|_, v| Ok(parts(&v)))),
            "branch" => {
                let (split, mut arms) = (input.split(), Vec::new());
                for test in step.0["tests"].as_array().into_iter().flatten() {
                    arms.push(split.branch(predicate(test.as_str().unwrap_or_default())?));
                }
                let arms = arms.into_iter().chain([split.otherwise()]).enumerate();
                self.nodes.extend(
                    arms.map(|(number, arm)| (format!("{id}.{number}"), Node::Stream(arm))),
                );
                return Ok(None);
            }
            "merge" => input.merge(&self.stream(step, 1)?),
            "repartition" => input.repartition(id),
            "toTable" => return self.stored_if_named(step, input.to_table(id)).map(Some),
            "count" | "reduce" | "aggregate" => return self.aggregate(step, &input).map(Some),
            "cogroup" => return self.cogroup(step).map(Some),
            "joinStream" => self.join_stream(step, &input)?,
            "joinTable" => {
                let (table, names) = (
                    self.table(step, 1)?,
                    step.millis("grace").into_iter().fold(Joined::named(id), Joined::grace),
                );
                texts(if is_left(step)? {
                    input.left_join_table(&table, names, |_, left, right| {
                        joined(Some(&left), right.as_ref())
                    })
                } else {
                    input.join_table(&table, names, |_, left, right| {
                        joined(Some(&left), Some(&right))
                    })
                })
            }
            "joinGlobal" => {
                let (Node::Global(table), key) = (self.input(step, 1)?, key()?) else {
                    bail!("input 1 is no global table")
                };
                let key = move |k: &Text, v: &Text| Ok(key(k, v));
                texts(if is_left(step)? {
                    input.left_join_global(&table, key, |_, left, right| {
                        joined(Some(&left), right.as_ref())
                    })
                } else {
                    input.join_global(&table, key, |_, left, right| {
                        joined(Some(&left), Some(&right))
                    })
                })
            }
            "process" => self.process(step, &input)?,
            other => return unknown("op on a stream", other),
        })))
    }

    fn join_stream(&self, step: Step<'_>, input: &Texts) -> Result<Texts> {
        let (other, id) = (self.stream(step, 1)?, step.text("id")?);
        let windows = JoinWindows::lopsided(step.millis("before")?, step.millis("after")?)
            .grace(step.millis("grace")?);
        Ok(texts(match step.text("type")? {
            "inner" => {
                input.join(&other, windows, id, |_, left, right| joined(Some(left), Some(right)))
            }
            "left" => {
                input.left_join(&other, windows, id, |_, left, right| joined(Some(left), right))
            }
            "outer" => input.outer_join(&other, windows, id, |_, left, right| joined(left, right)),
            other => return unknown("join type", other),
        }))
    }

    fn process(&mut self, step: Step<'_>, input: &Texts) -> Result<Texts> {
        let (name, retention) = (step.text("store")?, || step.millis("retention"));
        match step.text("kind")? {
            "keyValue" => self.probe(step, input, StoreBuilder::key_value(name, TEXT, TEXT)),
            "window" => self.probe(
                step,
                input,
                StoreBuilder::window(name, TEXT, TEXT, step.millis("span")?, retention()?),
            ),
            "session" => {
                self.probe(step, input, StoreBuilder::session(name, TEXT, TEXT, retention()?))
            }
            "versioned" => self.probe(
                step,
                input,
                StoreBuilder::versioned(name, TEXT, TEXT, step.millis("history")?),
            ),
            other => unknown("store kind", other),
        }
    }

    fn probe<S: Probed>(
        &mut self,
        step: Step<'_>,
        input: &Texts,
        store: StoreBuilder<S>,
    ) -> Result<Texts> {
        let (store, keys) = (self.builder.store(store), self.keys.clone());
        let (every, span) = (step.millis("every")?, step.millis("span").unwrap_or_default());
        let per_task = step.has("perTask");
        self.report::<S>(step);
        Ok(texts(input.process(step.text("id")?, move |node| {
            let probe = Probe { store: node.attach(&store), every, span, keys, per_task };
            move || probe.clone()
        })))
    }
}
