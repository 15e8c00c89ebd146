//! One short run. It needs the `bank` that `cargo test --workspace` builds beside `chaos`.

use std::process::Command;

#[test]
#[ignore = "needs Kafka and PostgreSQL"]
fn nothing_is_lost_doubled_or_wrong() {
    let arguments = "--seed 1 --seconds 20 --rate 200 --gap 2 --tls --compression lz4".split(' ');
    let output = Command::new(env!("CARGO_BIN_EXE_chaos")).args(arguments).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{}{report}", String::from_utf8_lossy(&output.stderr));
    assert!(report.contains("The database has 8000 postings"), "{report}");
    let last = report.lines().last().unwrap();
    assert!(
        last.starts_with(r#"{"records": 4000, "#) && !last.contains(r#""faults": 0"#),
        "{last}"
    );
    assert!(last.ends_with(r#""lost": 0, "duplicated": 0, "wrong": 0}"#), "{last}");
}
