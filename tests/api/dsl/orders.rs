#[path = "../../../examples/orders/topology.rs"]
mod example;

use millbeck::serdes::{I64, Json, TimeWindowed, Utf8};
use millbeck::{Optimization, Record, TestDriver, Topic};
use serde_json::json;

use self::example::{EnrichedOrder, GRACE, Order, WINDOW, topology};
use crate::topologies::{at, values};

fn send(
    driver: &mut TestDriver,
    status: &str,
    customer: &str,
    amount_cents: i64,
    millis: i64,
) -> Order {
    let [id, customer_id, status, channel] = ["o", customer, status, "web"].map(String::from);
    let order = Order { id, customer_id, status, channel, amount_cents };
    let record = Record::new(order.id.clone(), order.clone(), at(millis));
    driver.pipe(&Topic::new("orders", Utf8, Json::new()), record).unwrap();
    order
}

#[test]
fn revenue_comes_once_stream_time_passes_the_grace() {
    let mut driver = TestDriver::new(&topology(Optimization::NONE).unwrap()).unwrap();
    let revenue = Topic::new("revenue-by-channel", TimeWindowed::new(Utf8, WINDOW), I64);
    send(&mut driver, "PAID", "c", 1000, 1000);
    send(&mut driver, "PLACED", "c", 99, 1500);
    send(&mut driver, "PAID", "c", 2500, 2000);
    driver.advance_wall_clock(100 * (WINDOW + GRACE)).unwrap();
    send(&mut driver, "PAID", "c", 1, 359_999);
    assert_eq!(driver.read(&revenue).unwrap(), []);

    send(&mut driver, "PAID", "c", 1, 360_000);
    send(&mut driver, "PAID", "c", 7, 3000);
    let [result] = &driver.read(&revenue).unwrap()[..] else { panic!("not one result") };
    assert_eq!((&*result.key.key, result.key.start, result.value), ("web", at(0), 3500));
}

#[test]
fn placed_orders_get_their_customer() {
    let mut driver = TestDriver::new(&topology(Optimization::NONE).unwrap()).unwrap();
    let customer = json!({"tier": "gold"});
    let row = Record::new("c".into(), customer.clone(), at(1));
    driver.pipe(&Topic::new("customers", Utf8, Json::new()), row).unwrap();
    let order = send(&mut driver, "PLACED", "c", 5, 1);
    send(&mut driver, "PLACED", "unknown", 5, 1);
    send(&mut driver, "PAID", "c", 5, 1);
    let enriched = driver.read(&Topic::new("orders-enriched", Utf8, Json::<EnrichedOrder>::new()));
    assert_eq!(values(enriched.unwrap()), [EnrichedOrder { order, customer }]);
}
