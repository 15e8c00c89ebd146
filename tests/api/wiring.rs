use millbeck::serdes::{I64, Ignore, Utf8};
use millbeck::{
    ErrorKind, Node, Repartition, Sink, Source, StoreBuilder, Topology, TopologyBuilder,
};

use crate::topologies::*;

fn pass(builder: &mut TopologyBuilder, name: &str, parent: Node<Text>) -> Node<Text> {
    builder.processor(name, parent).build(run((), |(), ctx, record| ctx.forward(record)))
}

#[test]
fn the_description_is_javas() {
    let mut builder = Topology::builder();
    let store = builder.store(StoreBuilder::key_value("st", Utf8, Utf8));
    let listed = builder.source(Source::topics(["in", "in2"]).named("s"), Utf8, Utf8);
    let matched = builder.source(Source::pattern("a.*").named("pat"), Utf8, Utf8);
    let mut p = builder.processor("p", listed);
    p.attach(&store);
    let p = p.build(run((), |(), ctx, record: Text| ctx.forward(record)));
    builder.sink(Sink::topic("out").named("k"), p.clone(), Utf8, Utf8);
    builder.sink(Sink::topic("out").named("k2"), p, Utf8, Utf8);
    let _ = pass(&mut builder, "q", matched);
    // What Kafka Streams 4.4 prints for the same graph.
    let java = "Topologies:
   Sub-topology: 0
    Source: s (topics: [in, in2])
      --> p
    Processor: p (stores: [st])
      --> k, k2
      <-- s
    Sink: k (topic: out)
      <-- p
    Sink: k2 (topic: out)
      <-- p

  Sub-topology: 1
    Source: pat (topics: a.*)
      --> q
    Processor: q (stores: [])
      --> none
      <-- pat

";
    assert_eq!(builder.build().unwrap().describe(), java);
}

#[test]
fn a_repartition_splits_a_topology_and_a_shared_store_joins_one() {
    let mut builder = Topology::builder();
    let store = builder.store(counts_store());
    let (left, right) = (builder.source("left", Utf8, Utf8), builder.source("right", Utf8, Utf8));
    let moved = builder.repartition("moved", left, Utf8, Utf8);
    let counted = count(&mut builder, moved, &store);
    let mut look = builder.processor("line\nbreak", right);
    look.attach(&store);
    let _: Node<()> = look.build(run((), |(), _, _: Text| Ok(())));
    builder.sink("out", counted.clone(), Utf8, I64);
    builder.sink("out", counted, Utf8, I64);
    let description = builder.build().unwrap().describe();
    let subs: Vec<&str> = description.split("Sub-topology: ").skip(1).collect();
    assert_eq!(subs.len(), 2, "{description}");
    assert_mentions(
        &subs[0],
        &["left-source", "Sink: moved-repartition-sink (topic: moved-repartition)"],
    );
    assert_mentions(
        &subs[1],
        &["right-source", "Processor: line\\nbreak (stores: [counts])", "--> out-sink, out-sink-2"],
    );
}

#[test]
fn build_names_every_mistake() {
    let mut other = Topology::builder();
    let (foreign_node, foreign_store) = (
        other.source("elsewhere", Utf8, Utf8),
        other.store(StoreBuilder::key_value("theirs", Utf8, Utf8)),
    );

    let mut builder = Topology::builder();
    for name in ["twice", "twice", "a/b"] {
        builder.store(StoreBuilder::key_value(name, Utf8, Utf8));
    }
    let source = builder.source("in", Utf8, Utf8);
    for source in [
        Source::topic("in"),
        Source::topic("no spaces"),
        Source::topics([""; 0]),
        Source::pattern("i."),
        Source::pattern("a)(b"),
    ] {
        let _ = builder.source(source, Utf8, Utf8);
    }
    let _ = (
        pass(&mut builder, "same", source.clone()),
        pass(&mut builder, "same", source.clone()),
        pass(&mut builder, "", source.clone()),
    );
    let _ = pass(&mut builder, "orphan", foreign_node);
    let mut unfinished = builder.processor("unfinished", source.clone());
    let _ = (unfinished.attach(&foreign_store), unfinished.branch::<Text>());
    builder.store(StoreBuilder::key_value("set", Utf8, Ignore));
    let _ = builder.repartition("r", source.clone(), Utf8, Utf8);
    builder.feed_repartition("absent", source.clone(), Utf8, Utf8);
    let _ = builder.repartition(Repartition::named("r").partitions(0), source, Utf8, Utf8);

    let error = builder.build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Topology);
    assert_mentions(
        &error,
        &[
            "two stores are named \"twice\"",
            "the store \"twice\" is not attached",
            "\"a/b\" is not a valid store name",
            "the topic \"in\" is read twice",
            "\"no spaces\" is not a valid topic name",
            "an empty list of topics",
            "the topic \"in\" is also read by the pattern \"i.\"",
            "the source pattern \"a)(b\" is not valid",
            "two nodes are named \"same\"",
            "a node has an empty name",
            "the parent of \"orphan\" comes from another builder",
            "the node \"unfinished\" has no processor",
            "the store \"theirs\" of \"unfinished\" comes from another builder",
            "no repartition \"absent-repartition\" to feed",
            "two repartitions are named \"r-repartition\"",
            "needs at least one partition",
            "a branch of \"unfinished\" has no child",
            "the source \"r-repartition-source\" has no child",
            "the store \"set\" could hold nothing",
        ],
    );
    assert_mentions(&Topology::builder().build().unwrap_err(), &["no source"]);
}

#[test]
fn a_users_struct_that_holds_ours_can_derive_debug() {
    #[derive(Clone)]
    struct Secret;
    #[derive(Debug)]
    struct Held(millbeck::dsl::Materialized<Secret>, millbeck::TopologyBuilder);

    let held = Held(millbeck::dsl::Materialized::named("sums"), Topology::builder());
    assert_eq!(format!("{:?} {:?}", held.0, held.1), "Materialized { .. } TopologyBuilder { .. }");
}
