use std::sync::{Arc, Mutex};
use std::time::Duration;

use millbeck::serdes::{I64, Utf8};
use millbeck::{
    Context, ErrorKind, Processor, Record, Result, Sink, Source, TestDriver, Topic, Topology,
};

use crate::topologies::*;

type Journal = Arc<Mutex<Vec<String>>>;

struct Noisy(&'static str, Journal);

impl Noisy {
    fn note(&self, what: &str) -> Result<()> {
        self.1.lock().unwrap().push(format!("{what} {}", self.0));
        Ok(())
    }
}

impl Processor for Noisy {
    type In = Text;
    type Out = Text;

    fn init(&mut self, _: &mut Context<'_, Self>) -> Result<()> {
        self.note("init")
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, record: Text) -> Result<()> {
        self.note("enter")?;
        ctx.forward(record)?;
        self.note("leave")
    }

    fn close(&mut self) -> Result<()> {
        self.note("close")
    }
}

#[test]
fn a_record_goes_depth_first_to_every_child() {
    let journal = Journal::default();
    let mut builder = Topology::builder();
    let source = builder.source("in", Utf8, Utf8);
    let mut add = |name, parent| {
        let journal = journal.clone();
        builder.processor(name, parent).build(move || Noisy(name, journal.clone()))
    };
    let a = add("a", source);
    let (b, c) = (add("b", a.clone()), add("c", a));
    let _ = add("d", b.merge(c));
    let mut driver = TestDriver::new(&builder.build().unwrap()).unwrap();
    driver.pipe(&topic("in"), text("k", "v", 1)).unwrap();
    drop(driver);
    assert_eq!(
        journal.lock().unwrap().join(", "),
        "init d, init c, init b, init a, enter a, enter b, enter d, leave d, leave b, enter c, enter d, leave d, leave c, \
         leave a, close a, close b, close c, close d"
    );
}

#[test]
fn a_branch_reaches_one_chosen_child() {
    let mut builder = Topology::builder();
    let source = builder.source("in", Utf8, Utf8);
    let mut route = builder.processor("route", source);
    let (to_numbers, numbers) = route.branch();
    let rest = route.build(run(to_numbers, |to_numbers, ctx, record: Text| {
        match record.value.parse::<i64>() {
            Ok(number) => ctx.forward_to(*to_numbers, record.with_value(number)),
            Err(_) => ctx.forward(record),
        }
    }));
    builder.sink("numbers", numbers, Utf8, I64);
    builder.sink("rest", rest, Utf8, Utf8);
    let mut driver = TestDriver::new(&builder.build().unwrap()).unwrap();
    ["7", "seven"].iter().for_each(|value| driver.pipe(&topic("in"), text("k", value, 1)).unwrap());
    assert_eq!(values(driver.read(&Topic::new("numbers", Utf8, I64)).unwrap()), [7]);
    assert_eq!(values(driver.read(&topic("rest")).unwrap()), ["seven"]);
}

#[test]
fn a_branch_of_another_processor_is_an_error() {
    let mut builder = Topology::builder();
    let source = builder.source("in", Utf8, Utf8);
    let mut first = builder.processor("first", source);
    let (branch, side) = first.branch::<Text>();
    let first = first.build(run((), |(), ctx, record: Text| ctx.forward(record)));
    builder.sink("side", side, Utf8, Utf8);
    let _: millbeck::Node<()> = builder
        .processor("second", first)
        .build(run(branch, |branch, ctx, record| ctx.forward_to(*branch, record)));
    let error = TestDriver::new(&builder.build().unwrap())
        .unwrap()
        .pipe(&topic("in"), text("k", "v", 1))
        .unwrap_err();
    assert_mentions(&error, &["node \"second\"", "belongs to another processor"]);
}

#[test]
fn the_context_tells_place_and_time() {
    let topology = through(
        "in",
        "out",
        run((), |(), ctx, record: Text| {
            let origin = ctx.origin().unwrap();
            let (stream, wall) = (ctx.stream_time().unwrap(), ctx.wall_clock());
            let told = format!(
                "{} {} {} {} {stream} {wall}",
                origin.topic,
                origin.partition,
                origin.offset,
                ctx.task()
            );
            ctx.forward(record.with_value(told))
        }),
    );
    let mut driver = TestDriver::builder(&topology).wall_clock(at(1000)).build().unwrap();
    driver.pipe(&topic("in"), text("k", "v", 20)).unwrap();
    driver.advance_wall_clock(Duration::from_millis(5)).unwrap();
    driver.pipe(&topic("in"), text("k", "v", 10)).unwrap();
    assert_eq!(
        values(driver.read(&topic("out")).unwrap()),
        ["in 0 0 0_0 20 1000", "in 0 1 0_0 20 1005"]
    );
}

#[test]
fn sources_read_lists_and_patterns_and_sinks_choose_topics() {
    let mut builder = Topology::builder();
    let listed = builder.source(Source::topics(["a", "b"]), Utf8, Utf8);
    let matched = builder.source(Source::pattern("log-[0-9]+"), Utf8, Utf8);
    builder.sink(
        Sink::dynamic(|record: &Text| record.key.clone()),
        listed.merge(matched),
        Utf8,
        Utf8,
    );
    let mut driver = TestDriver::new(&builder.build().unwrap()).unwrap();
    for (input, output) in [("a", "x"), ("b", "y"), ("log-12", "x")] {
        driver.pipe(&topic(input), text(output, input, 1)).unwrap();
    }
    assert_eq!(values(driver.read(&topic("x")).unwrap()), ["a", "log-12"]);
    assert_eq!(values(driver.read(&topic("y")).unwrap()), ["b"]);
    assert_eq!(
        driver.pipe(&topic("log-12-old"), text("x", "", 1)).unwrap_err().kind(),
        ErrorKind::Topic
    );
    assert_mentions(
        &driver.pipe(&topic("a"), text("../x", "", 1)).unwrap_err(),
        &["not a valid topic name", "offset 1"],
    );
}

#[test]
fn timestamp_0_survives_a_repartition_and_a_sink() {
    let mut builder = Topology::builder();
    let source = builder.source("in", Utf8, Utf8);
    let moved = builder.repartition("moved", source, Utf8, Utf8);
    let stamped = builder.processor("stamp", moved).build(run((), |(), ctx, record: Text| {
        let seen = record.timestamp.to_string();
        ctx.forward(record.with_value(seen))
    }));
    builder.sink("out", stamped, Utf8, Utf8);
    let mut driver = TestDriver::new(&builder.build().unwrap()).unwrap();
    [0, 1].into_iter().for_each(|time| {
        driver.pipe(&topic("in"), Record::new("k".into(), String::new(), at(time))).unwrap()
    });
    assert_eq!(driver.read(&topic("out")).unwrap(), [text("k", "0", 0), text("k", "1", 1)]);
}
