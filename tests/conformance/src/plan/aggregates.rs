use anyhow::Result;
use millbeck::dsl::{
    Grouped, SessionWindows, SlidingWindows, Table, TimeWindows, WindowKind, WindowedStream,
};
use millbeck::{Sessions, Timestamped, Windowed, Windows};

use super::tables::decimal;
use super::{Node, Plan, TEXT, Texts, materialized};
use crate::case::{Step, Text};
use crate::stores::Shown;
use crate::vocabulary::{added, mapper, merged, shown, zero};

type WindowedRows = Table<Windowed<Text>, Text>;

enum Window {
    None,
    Time(TimeWindows),
    Sliding(SlidingWindows),
    Session(SessionWindows),
}

fn window(step: Step<'_>) -> Result<Window> {
    let window = Step(&step.0["window"]);
    let Ok(grace) = window.millis("grace") else { return Ok(Window::None) };
    Ok(match (window.millis("gap"), window.millis("difference")) {
        (Ok(gap), _) => Window::Session(SessionWindows::of_gap(gap).grace(grace)),
        (_, Ok(difference)) => {
            Window::Sliding(SlidingWindows::of_difference(difference).grace(grace))
        }
        _ => Window::Time(
            TimeWindows::hopping(window.millis("size")?, window.millis("advance")?).grace(grace),
        ),
    })
}

/// `aggregate` is a method of its own for sessions, so the caller supplies it.
fn windowed<W: WindowKind>(
    step: Step<'_>,
    groups: &Grouped<Text, Text>,
    windows: W,
    aggregate: impl FnOnce(WindowedStream<Text, Text, W>) -> WindowedRows,
) -> Result<Node> {
    let (windowed, resets) = (groups.windowed_by(windows), step.has("reset"));
    let windowed = if step.has("final") { windowed.emit_on_close() } else { windowed };
    Ok(Node::Windowed(match step.text("op")? {
        "count" => decimal(windowed.count(materialized(step)?)),
        "reduce" => {
            windowed.reduce(move |sum, value| added(resets, &sum, &value), materialized(step)?)
        }
        _ => aggregate(windowed),
    }))
}

impl Plan<'_> {
    fn report_aggregate<V: Shown>(&mut self, step: Step<'_>, window: &Window) {
        match window {
            Window::None => self.report_table::<V>(step),
            Window::Session(_) => self.report::<Sessions<Text, V>>(step),
            _ => self.report::<Windows<Text, Timestamped<V>>>(step),
        }
    }

    pub(super) fn aggregate(&mut self, step: Step<'_>, input: &Texts) -> Result<Node> {
        let groups = match step.text("key").ok().map(mapper).transpose()? {
            Some(key) => input.group_by(move |k, v| Ok(key(&k, v)), TEXT),
            None => input.group_by_key(),
        };
        let (op, window, resets) = (step.text("op")?, window(step)?, step.has("reset"));
        if op == "count" {
            self.report_aggregate::<i64>(step, &window);
        } else {
            self.report_aggregate::<Text>(step, &window);
        }
        let add = move |_: &Text, value: &Text, sum: Text| added(resets, &sum, value);
        let store = materialized(step)?.value_serde(TEXT);
        match window {
            Window::None => Ok(Node::Table(match op {
                "count" => decimal(groups.count(materialized(step)?)),
                "reduce" => groups
                    .reduce(move |sum, value| added(resets, &sum, &value), materialized(step)?),
                _ => groups.aggregate(zero, add, store),
            })),
            Window::Time(windows) => {
                windowed(step, &groups, windows, |it| it.aggregate(zero, add, store))
            }
            Window::Sliding(windows) => {
                windowed(step, &groups, windows, |it| it.aggregate(zero, add, store))
            }
            Window::Session(windows) => {
                windowed(step, &groups, windows, |it| it.aggregate(zero, add, merged, store))
            }
        }
    }

    pub(super) fn cogroup(&mut self, step: Step<'_>) -> Result<Node> {
        let groups = |place| {
            Ok::<_, anyhow::Error>(
                self.stream(step, place)?
                    .group_by_key()
                    .named(&format!("{}-{place}", step.text("id")?)),
            )
        };
        let add = |place: usize| {
            move |_: &Text, value: &Text, sum: Text| {
                Ok(Some(format!("{}+{place}:{}", shown(&sum), shown(value))))
            }
        };
        let mut all = groups(0)?.cogroup(add(0));
        for place in 1..step.inputs().len() {
            all = all.cogroup(&groups(place)?, add(place));
        }
        let (window, store) = (window(step)?, materialized(step)?.value_serde(TEXT));
        self.report_aggregate::<Text>(step, &window);
        Ok(match window {
            Window::None => Node::Table(all.aggregate(zero, store)),
            Window::Time(windows) => {
                Node::Windowed(all.windowed_by(windows).aggregate(zero, store))
            }
            Window::Sliding(windows) => {
                Node::Windowed(all.windowed_by(windows).aggregate(zero, store))
            }
            Window::Session(windows) => {
                Node::Windowed(all.windowed_by(windows).aggregate(zero, merged, store))
            }
        })
    }
}
