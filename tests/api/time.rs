use std::time::Duration;

use millbeck::serdes::Utf8;
use millbeck::{
    ErrorKind, Every, Punctuator, Source, TestDriver, Timestamp, TimestampExtractor, Topology,
};

use crate::topologies::*;

const TEN: Duration = Duration::from_millis(10);

fn ticking(every: Every) -> Topology {
    through(
        "in",
        "out",
        run_with_init(
            every,
            |every, ctx| {
                ctx.schedule(*every, |_, ctx, now| {
                    assert_eq!(ctx.origin(), None);
                    ctx.forward(text("tick", "", now.as_millis()))
                })?;
                Ok(())
            },
            |_, _, _| Ok(()),
        ),
    )
}

fn times(driver: &mut TestDriver) -> Vec<i64> {
    driver.read(&topic("out")).unwrap().iter().map(|record| record.timestamp.as_millis()).collect()
}

/// The expectations are what Kafka Streams 4.4 gives, started at 1002 and moved through the same times.
#[test]
fn punctuators_fire_when_javas_do() {
    let moments =
        [1003, 1005, 1009, 1010, 1012, 1015, 1019, 1022, 1057, 1059, 1060, 1062, 1065, 1070];
    let cases: [(Option<i64>, &[i64], &[i64]); 7] = [
        (None, &[1003, 1010, 1022, 1057, 1060, 1070], &[1012, 1022, 1057, 1062]),
        (Some(5), &[1003, 1005, 1015, 1057, 1065], &[1005, 1015, 1057, 1065]),
        (Some(992), &[1003, 1012, 1022, 1057, 1062], &[1012, 1022, 1057, 1062]),
        (Some(1001), &[1003, 1012, 1022, 1057, 1062], &[1012, 1022, 1057, 1062]),
        (Some(1002), &[1003, 1012, 1022, 1057, 1062], &[1003, 1012, 1022, 1057, 1062]),
        (Some(1005), &[1005, 1015, 1057, 1065], &[1005, 1015, 1057, 1065]),
        (Some(1025), &[1057, 1065], &[1057, 1065]),
    ];
    for (anchor, by_stream_time, by_wall_clock) in cases {
        let driver = |every: Every| {
            let every = anchor.map_or(every, |anchor| every.anchored_at(at(anchor)));
            TestDriver::builder(&ticking(every)).wall_clock(at(1002)).build().unwrap()
        };
        let (mut stream, mut wall, mut now) =
            (driver(Every::stream_time(TEN)), driver(Every::wall_clock(TEN)), at(1002));
        for moment in moments {
            stream.pipe(&topic("in"), text("k", "v", moment)).unwrap();
            wall.advance_wall_clock(at(moment).since(now)).unwrap();
            now = at(moment);
        }
        assert_eq!(times(&mut stream), by_stream_time, "stream time from {anchor:?}");
        assert_eq!(times(&mut wall), by_wall_clock, "the wall clock from {anchor:?}");
    }
}

#[test]
fn each_clock_moves_only_its_own_punctuators() {
    let mut stream = TestDriver::new(&ticking(Every::stream_time(TEN))).unwrap();
    stream.advance_wall_clock(TEN * 100).unwrap();
    let mut wall = TestDriver::new(&ticking(Every::wall_clock(TEN))).unwrap();
    wall.pipe(&topic("in"), text("k", "v", 5000)).unwrap();
    assert_eq!((times(&mut stream), times(&mut wall)), (vec![], vec![]));
}

#[test]
fn a_punctuator_can_cancel_itself_and_another_that_is_due() {
    let topology = through(
        "in",
        "out",
        run_with_init(
            Vec::<Punctuator>::new(),
            |handles, ctx| {
                for _ in 0..2 {
                    handles.push(ctx.schedule(Every::wall_clock(TEN), |this, ctx, now| {
                        this.state.iter().for_each(|&handle| ctx.cancel(handle));
                        ctx.forward(text("tick", "", now.as_millis()))
                    })?);
                }
                Ok(())
            },
            |_, _, _| Ok(()),
        ),
    );
    let mut driver = TestDriver::new(&topology).unwrap();
    (0..3).for_each(|_| driver.advance_wall_clock(TEN).unwrap());
    assert_eq!(times(&mut driver), [10]);
}

#[test]
fn the_end_of_time_overflows_nothing() {
    let mut driver = TestDriver::new(&ticking(Every::stream_time(TEN))).unwrap();
    (0..2).for_each(|_| driver.pipe(&topic("in"), text("k", "v", i64::MAX)).unwrap());
    assert_eq!(times(&mut driver), [i64::MAX]);
    let mut driver = TestDriver::new(&ticking(Every::wall_clock(Duration::MAX))).unwrap();
    driver.advance_wall_clock(Duration::MAX).unwrap();
    assert_eq!(times(&mut driver), [0; 0]);
    assert_eq!(
        (at(5) + Duration::MAX, at(5) - TEN, at(5).since(at(9))),
        (Timestamp::MAX, at(-5), Duration::ZERO)
    );
}

#[test]
fn an_interval_under_a_millisecond_is_an_error() {
    let error =
        TestDriver::new(&ticking(Every::wall_clock(Duration::from_micros(999)))).err().unwrap();
    assert_mentions(&error, &["at least 1 ms", "node \"step\""]);
}

fn extracting(
    extractor: TimestampExtractor<String, String>,
    inputs: &[(&str, i64)],
) -> Result<(Vec<i64>, u64), millbeck::Error> {
    let mut builder = Topology::builder();
    let source = builder.source(Source::topic("in").timestamps(extractor), Utf8, Utf8);
    builder.sink("out", source, Utf8, Utf8);
    let mut driver = TestDriver::builder(&builder.build()?).wall_clock(at(999)).build()?;
    inputs
        .iter()
        .try_for_each(|(value, time)| driver.pipe(&topic("in"), text("k", value, *time)))?;
    Ok((times(&mut driver), driver.take_skipped()))
}

#[test]
fn extractors_fail_on_skip_or_replace_an_invalid_timestamp() {
    let inputs = [("", 30), ("", 20), ("", -1), ("", 40)];
    let error = extracting(TimestampExtractor::record_time(), &inputs).unwrap_err();
    assert_eq!((error.kind(), error.offset()), (ErrorKind::Timestamp, Some(2)));
    assert_eq!(
        extracting(TimestampExtractor::record_time_or_skip(), &inputs).unwrap(),
        (vec![30, 20, 40], 1)
    );
    assert_eq!(
        extracting(TimestampExtractor::record_time_or_partition_time(), &inputs).unwrap(),
        (vec![30, 20, 30, 40], 0)
    );
    let error =
        extracting(TimestampExtractor::record_time_or_partition_time(), &[("", -1)]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timestamp);
    assert_eq!(extracting(TimestampExtractor::wall_clock(), &inputs).unwrap(), (vec![999; 4], 0));
}

#[test]
fn a_users_extractor_sees_the_record_and_partition_time() {
    let from_value = || {
        TimestampExtractor::new(|record: &Text, partition_time| match record.value.as_str() {
            "previous" => Ok(partition_time),
            number => Ok(Some(at(number.parse()?))),
        })
    };
    let inputs = [("previous", 1), ("70", 1), ("-3", 1), ("previous", 1)];
    assert_eq!(extracting(from_value(), &inputs).unwrap(), (vec![70, 70], 2));
    assert_mentions(
        &extracting(from_value(), &[("noon", 1)]).unwrap_err(),
        &["invalid digit", "offset 0"],
    );
}
