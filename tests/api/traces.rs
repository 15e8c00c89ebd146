use std::sync::{Arc, Mutex};

use millbeck::dsl::StreamsBuilder;
use millbeck::serdes::Utf8;
use millbeck::{Calls, Headers, Optimization, TestDriver};
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::layer::SubscriberExt;

use crate::topologies::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

#[tokio::test]
async fn a_records_trace_goes_on_through_its_call_and_into_its_output() {
    let tracer = SdkTracerProvider::builder().build().tracer("test");
    let subscriber =
        tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer));
    let _subscriber = tracing::subscriber::set_default(subscriber);
    let (builder, spans) = (StreamsBuilder::new(), Arc::new(Mutex::new(Vec::new())));
    let seen = spans.clone();
    let call = move |_, value| {
        let seen = seen.clone();
        async move {
            tokio::task::yield_now().await;
            seen.lock()
                .unwrap()
                .push(tracing::Span::current().context().span().span_context().clone());
            Ok(value)
        }
    };
    builder
        .stream("in", Utf8, Utf8)
        .map_values_async(Calls::up_to(2), call)
        .with_value_serde(Utf8)
        .to("out");
    let mut driver = TestDriver::new(&builder.build(Optimization::default()).unwrap()).unwrap();
    let traced = |parent: String| {
        let headers = [("traceparent", Some(parent.into())), ("tracestate", Some(b"a=b".into()))];
        text("k", "v", 1).with_headers(Headers::from_iter(headers))
    };
    let inputs =
        [traced(format!("00-{TRACE}-{PARENT}-01")), traced("nonsense".into()), text("k", "v", 1)];
    inputs.iter().for_each(|record| driver.pipe(&topic("in"), record.clone()).unwrap());
    driver.finish_calls().await.unwrap();

    let spans = spans.lock().unwrap();
    assert_eq!((spans[0].trace_id().to_string(), spans[1].is_valid()), (TRACE.into(), false));
    assert_ne!(spans[0].span_id().to_string(), PARENT);
    let own = traced(format!("00-{TRACE}-{}-01", spans[0].span_id()));
    assert_eq!(driver.read(&topic("out")).unwrap(), [own, inputs[1].clone(), inputs[2].clone()]);
}
