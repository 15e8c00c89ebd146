//! Runs Millbeck's Nexmark queries through the benchmark, which checks their answers against SQL.

use std::process::{Command, Stdio};

use serde_json::Value;

/// The queries of each process. A run mostly waits, so several go on at once.
const SHARES: [&[&str]; 3] = [
    &["q0", "q3", "q5", "q8", "q19"],
    &["q1", "q4", "q7", "q15", "q18"],
    &["q2", "q9", "q11", "q20"],
];

#[test]
#[ignore = "needs a broker"]
fn every_query_gives_the_right_answer() {
    let broker = std::env::var("MILLBECK_TEST_BROKER").expect("run this through scripts/test");
    let benchmarks = SHARES.map(|queries| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_millbeck-bench"));
        command.args(["nexmark", "--json", "--no-java", "--runs=1", "--broker", &broker]);
        // 200 s of event time: many windows, and bidders with several sessions.
        command.args(["--events=20000", "--event-rate=100"]).args(queries);
        command.args((!cfg!(feature = "mimalloc")).then_some("--system-allocator"));
        command.stdout(Stdio::piped()).spawn().unwrap()
    });
    let outputs = benchmarks.map(|benchmark| benchmark.wait_with_output().unwrap());
    for (queries, output) in SHARES.into_iter().zip(outputs) {
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success(), "{text}");
        assert_eq!(text.lines().count(), queries.len(), "{text}");
        for (query, line) in queries.iter().zip(text.lines()) {
            let line: Value = serde_json::from_str(line).unwrap();
            assert_eq!(line["workload"], format!("nexmark-{query}"));
            assert!(line["millbeck"]["records_per_s"].is_number(), "{line}");
        }
    }
}
